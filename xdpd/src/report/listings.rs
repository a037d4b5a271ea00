//! The parts of the policy as the API lists them.

use xdpd_proto::v1;

use super::stats;
use crate::engine::Snapshot;
use xdpd_policy::error::Result;
use xdpd_policy::{Entry, Interface, Layer, Limit, Mode, Rule, Set};

fn layer(in_file: bool, in_runtime: bool) -> String {
    match (in_file, in_runtime) {
        (true, true) => "file+runtime",
        (true, false) => "file",
        (false, true) => "runtime",
        (false, false) => "built-in",
    }
    .into()
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

pub fn interfaces(snapshot: &Snapshot) -> Vec<v1::Interface> {
    let Snapshot { state, policy, view, .. } = snapshot;
    let (file, runtime) = (&state.layers.file.policy, &state.layers.runtime.policy);
    let mut all = file.interfaces.clone();
    all.extend(policy.interfaces.clone());
    let describe = |(name, settings): (_, Interface)| {
        let mut listed = v1::Interface {
            layer: layer(
                file.interfaces.contains_key(&name),
                runtime.interfaces.contains_key(&name),
            ),
            detached: !policy.interfaces.contains_key(&name),
            problem: view.unattached.get(&name).cloned().unwrap_or_default(),
            settings: Some(interface_settings(&settings)),
            name: format!("{name}"),
            ..v1::Interface::default()
        };
        if let Some(link) = view.attached.get(&name) {
            let mode = if link.generic { Mode::Generic } else { Mode::Native };
            listed.attached = true;
            listed.mode = mode.to_string();
            listed.program_id = link.program_id;
            if let Some(program) = link.programs {
                listed.instructions = program.instructions;
                listed.verified_instructions = program.verified_instructions;
            }
            listed.problem = match settings.mode() {
                wanted if wanted == mode => String::new(),
                Mode::Auto => snapshot.fallback(&name).unwrap_or_default(),
                wanted => format!("in {mode} mode; detach and attach it to get {wanted} mode"),
            };
        }
        listed
    };
    all.into_iter().map(describe).collect()
}

fn interface_settings(interface: &Interface) -> v1::InterfaceSettings {
    let [default, malformed, neighbors] = interface.actions().map(|(_, it)| Some(it.to_string()));
    v1::InterfaceSettings {
        mode: Some(interface.mode().to_string()),
        default,
        malformed,
        neighbors,
        block: Some(interface.blocks()),
        promiscuous: Some(interface.is_promiscuous()),
        batching: Some(interface.batching().to_string()),
        required: Some(interface.is_required()),
    }
}

pub fn rule(snapshot: &Snapshot, position: usize) -> Result<v1::RuleInfo> {
    let (rule, traffic) = (&snapshot.policy.rules[position], stats::rule(snapshot, position)?);
    let layer = match &*rule.holder {
        own @ ("guard" | "fleet" | "file") => own.into(),
        _ => Layer::Runtime.to_string(),
    };
    Ok(v1::RuleInfo {
        rule: Some(rule_fields(rule)),
        layer,
        expires_at: rule.expires_at.map(|time| time.to_string()),
        packets: traffic.packets,
        bytes: traffic.bytes,
        limited_packets: traffic.limited_packets,
        holder: rule.holder.to_string(),
    })
}

fn rule_fields(rule: &Rule) -> v1::Rule {
    let limit = |limit: &Limit| v1::Limit {
        rate: limit.rate.to_string(),
        burst: Some(limit.burst()),
        per: Some(limit.per().to_string()),
        prefix4: limit.prefix_lengths().map(|lengths| lengths.0),
        prefix6: limit.prefix_lengths().map(|lengths| lengths.1),
        ban: limit.ban.map(|time| time.to_string()),
    };
    let mut listed = v1::Rule {
        name: rule.name.to_string(),
        action: rule.action.to_string(),
        interfaces: rule.interfaces.texts(),
        mark: rule.mark,
        syncookies: rule.syncookies,
        priority: rule.priority,
        log: rule.log,
        comment: rule.comment.clone(),
        limits: rule.limits.iter().map(limit).collect(),
        ..v1::Rule::default()
    };
    rule.matches.iter().for_each(|it| listed.set_texts(it.field(), it.texts()));
    listed
}

pub fn sets(snapshot: &Snapshot) -> Vec<v1::Set> {
    let sets = snapshot.state.layers.sets.iter().map(|(name, set)| v1::Set {
        name: name.to_string(),
        layer: layer(set.config.is_some(), set.in_runtime()),
        entries: set.len() as u64,
        file_entries: set.file.len() as u64,
        runtime_entries: (set.len() - set.file.len()) as u64,
        exclude: texts(set.exclude()),
        exclude_sets: texts(set.exclude_sets()),
    });
    sets.collect()
}

pub fn entry(set: &Set, entry: Entry<'_>) -> v1::Entry {
    let entries = set.entries_of(entry.holder);
    let hold = entries.single(entry.prefix).cloned().unwrap_or_default();
    v1::Entry {
        prefix: entry.prefix.to_string(),
        layer: entry.layer.to_string(),
        holder: entry.holder.shown().into(),
        reason: entries.reason_of(&hold).map(ToString::to_string),
        added_at: hold.added_at().map(|time| time.to_string()),
        expires_at: entry.expires_at.map(|time| time.to_string()),
    }
}

pub fn pools(snapshot: &Snapshot) -> Vec<v1::Pool> {
    let layers = &snapshot.state.layers;
    let (file, runtime) = (&layers.file.policy.pools, &layers.runtime.policy.pools);
    let pools = snapshot.policy.pools.iter().map(|(name, pool)| v1::Pool {
        name: name.to_string(),
        settings: Some(v1::PoolSettings {
            cpus: pool.cpus.as_ref().map(ToString::to_string),
            queue_size: Some(pool.queue_size()),
            tunnels: Some(pool.tunnels().on),
            vxlan_ports: texts(pool.tunnels().vxlan_ports),
            wake_rate: Some(pool.wake_rate()),
            overflow: Some(pool.overflow().to_string()),
            reserve: Some(pool.reserve()),
            balance: Some(pool.balance().to_string()),
        }),
        layer: layer(file.contains_key(name), runtime.contains_key(name)),
        active_cpus: snapshot.view.placement.pools.get(name).cloned().unwrap_or_default(),
    });
    pools.collect()
}

pub fn forwards(snapshot: &Snapshot) -> Vec<v1::Forward> {
    let layers = &snapshot.state.layers;
    let (file, runtime) = (&layers.file.policy.forwards, &layers.runtime.policy.forwards);
    let forwards = snapshot.policy.forwards.iter().map(|(name, forward)| v1::Forward {
        name: name.to_string(),
        settings: Some(v1::ForwardSettings {
            devices: texts(forward.devices()),
            tunnels: Some(forward.tunnels().on),
            vxlan_ports: texts(forward.tunnels().vxlan_ports),
            src_mac: forward.src_mac.map(|mac| mac.to_string()),
            dst_mac: forward.dst_mac.map(|mac| mac.to_string()),
            push_vlan: forward.push_vlan,
            pop_vlan: Some(forward.pop_vlan.unwrap_or(false)),
            balance: Some(forward.balance().to_string()),
        }),
        layer: layer(file.contains_key(name), runtime.contains_key(name)),
        active_devices: texts(snapshot.view.placement.forwards.get(name).into_iter().flatten()),
    });
    forwards.collect()
}
