//! The parts of the policy as the API lists them.

use xdpd_proto::v1;

use super::policy::ToApi;
use super::stats;
use crate::engine::Snapshot;
use xdpd_policy::error::Result;
use xdpd_policy::{Entry, Interface, Layer, Mode, Set};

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
    let file = &state.layers.file.policy.interfaces;
    let runtime = &state.layers.runtime.policy.interfaces;
    let mut all = file.clone();
    all.extend(policy.interfaces.clone());
    let describe = |(name, settings): (_, Interface)| {
        let mut listed = v1::Interface {
            layer: layer(file.contains_key(&name), runtime.contains_key(&name)),
            detached: !policy.interfaces.contains_key(&name),
            problem: view.unattached.get(&name).cloned().unwrap_or_default(),
            settings: Some(settings.to_api()),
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

pub fn rule(snapshot: &Snapshot, position: usize) -> Result<v1::RuleInfo> {
    let (rule, traffic) = (&snapshot.policy.rules[position], stats::rule(snapshot, position)?);
    let layer = match &*rule.holder {
        own @ ("guard" | "fleet" | "file") => own.into(),
        _ => Layer::Runtime.to_string(),
    };
    Ok(v1::RuleInfo {
        rule: Some(rule.to_api()),
        layer,
        expires_at: rule.expires_at.map(|time| time.to_string()),
        packets: traffic.packets,
        bytes: traffic.bytes,
        limited_packets: traffic.limited_packets,
        holder: rule.holder.to_string(),
    })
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
        settings: Some(pool.to_api()),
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
        settings: Some(forward.to_api()),
        layer: layer(file.contains_key(name), runtime.contains_key(name)),
        active_devices: texts(snapshot.view.placement.forwards.get(name).into_iter().flatten()),
    });
    forwards.collect()
}
