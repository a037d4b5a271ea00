//! Reads the counters and balances the ledger.

use std::collections::BTreeMap;
use std::io;

use xdpd_abi::ledger::{
    Bulks, DEVICE_SLOTS, ERRNOS, ErrorSite, Events, Outcome, Outcomes, RETIRED_SLOT, Traffic,
};
use xdpd_proto::v1::{
    CpuPairStats, CpuStats, ErrorStats, InterfaceStats, Ledger, RuleStats, Stats, ThreadStats,
    TransmitStats,
};

use crate::dataplane::sum;
use crate::engine::Snapshot;
use crate::error::{Context, Result};
use crate::policy::{Action, Time};

pub const ACTIONS: [&str; 5] = ["pass", "drop", "tx", "redirect", "aborted"];
pub const TARGETS: [(&str, ErrorSite); 2] =
    [("cpu", ErrorSite::RedirectCpu), ("forward", ErrorSite::RedirectForward)];
/// By XDP's numbers.
const EXCEPTIONS: [&str; 6] = ["aborted", "drop", "pass", "tx", "redirect", "other"];

/// What an outcome counts as, besides its action.
enum Detail {
    None,
    Reason(&'static str),
    Target(&'static str),
    Fallback(&'static str),
    /// Dropped, because this kind of target was missing.
    NoTarget(&'static str),
}

const OUTCOMES: [(Outcome, &str, Detail); 13] = [
    (Outcome::Pass, "pass", Detail::None),
    (Outcome::DropRule, "drop", Detail::Reason("rule")),
    (Outcome::DropBlock, "drop", Detail::Reason("block")),
    (Outcome::DropDefault, "drop", Detail::Reason("default")),
    (Outcome::DropLimit, "drop", Detail::Reason("limit")),
    (Outcome::DropMalformed, "drop", Detail::Reason("malformed")),
    (Outcome::DropNoTarget, "drop", Detail::NoTarget("forward")),
    (Outcome::Tx, "tx", Detail::None),
    (Outcome::Aborted, "aborted", Detail::None),
    (Outcome::RedirectCpu, "redirect", Detail::Target("cpu")),
    (Outcome::FallbackCpu, "pass", Detail::Fallback("cpu")),
    (Outcome::RedirectForward, "redirect", Detail::Target("forward")),
    (Outcome::RedirectForwardGeneric, "redirect", Detail::Target("forward")),
];

pub fn errno_names() -> impl Iterator<Item = &'static str> {
    ERRNOS.iter().map(|&(_, name)| name).chain(["other"])
}

/// The counts of the rule at a position in the policy.
pub fn rule_traffic(snapshot: &Snapshot, position: usize) -> Result<Traffic> {
    let slot = snapshot.view.placement.rule_slots.get(position);
    let counts = slot.map(|&slot| snapshot.view.ledger.rule_traffic.get_all(slot)).transpose();
    Ok(sum(counts.context("cannot read a rule's counters")?.unwrap_or_default()))
}

/// `rules` are positions in the policy.
pub fn stats(snapshot: &Snapshot, rules: impl IntoIterator<Item = usize>) -> Result<Stats> {
    let mut stats = Stats { time_ms: Time::now().millis(), ..Stats::default() };
    read_interfaces(snapshot, &mut stats)
        .and_then(|()| read_cpumap(snapshot, &mut stats))
        .context("cannot read the counters")?;
    for position in rules {
        let Traffic { packets, bytes } = rule_traffic(snapshot, position)?;
        let name = snapshot.policy.rules[position].name.to_string();
        stats.rules.push(RuleStats { name, packets, bytes });
    }
    balance(snapshot, &mut stats);
    Ok(stats)
}

fn add(counts: &mut BTreeMap<String, u64>, key: &str, count: u64) {
    *counts.entry(key.to_owned()).or_default() += count;
}

fn read_interfaces(snapshot: &Snapshot, stats: &mut Stats) -> io::Result<()> {
    let (view, ledger) = (&snapshot.view, &snapshot.view.ledger);
    let named = view.devices.iter().map(|(name, &slot)| (slot, name.as_str()));
    let slots: Vec<(u32, &str)> = named.chain([(RETIRED_SLOT, "(retired)")]).collect();
    stats.cpus =
        ledger.possible_cpus.iter().map(|&cpu| CpuStats { cpu, ..Default::default() }).collect();

    for &(slot, name) in &slots {
        let per_cpu = ledger.outcomes.get_all(slot)?;
        for (cpu, outcomes) in stats.cpus.iter_mut().zip(&per_cpu) {
            for (outcome, action, _) in &OUTCOMES {
                add(&mut cpu.packets, action, outcomes[*outcome as usize].packets);
            }
        }
        // Attempts are read before errors, so their difference is never too high.
        let (outcomes, events) = (sum(per_cpu), sum(ledger.events.get_all(slot)?));
        let has_counts = bytemuck::bytes_of(&outcomes).iter().any(|&byte| byte != 0);
        if has_counts || snapshot.policy.interfaces.contains_key(name) {
            stats.interfaces.push(interface(snapshot, name, &outcomes, &events));
        }
        if events.other_egress.bulks > 0 {
            stats.transmits.push(transmit(name, "(other)", events.other_egress));
        }
    }
    stats.cpus.retain(|it| {
        snapshot.host.online_cpus.contains(&it.cpu) || it.packets.values().any(|&n| n > 0)
    });

    let names: BTreeMap<u32, &str> = slots.into_iter().collect();
    for pair in ledger.transmits.keys()? {
        let name = |slot| names.get(&slot).copied().unwrap_or("(retired)");
        let bulks = sum(ledger.transmits.get_all(pair)?);
        stats.transmits.push(transmit(name(pair / DEVICE_SLOTS), name(pair % DEVICE_SLOTS), bulks));
    }
    stats.transmits.sort_by(|a, b| (&a.interface, &a.egress).cmp(&(&b.interface, &b.egress)));
    Ok(())
}

fn interface(
    snapshot: &Snapshot,
    name: &str,
    outcomes: &Outcomes,
    events: &Events,
) -> InterfaceStats {
    let errors = |sites: &[(&str, ErrorSite)]| {
        let all = sites.iter().flat_map(|&(target, site)| {
            errno_names().zip(events.errors[site as usize]).map(move |(errno, packets)| {
                ErrorStats { target: target.into(), errno: errno.into(), packets }
            })
        });
        all.filter(|error| error.packets > 0).collect()
    };
    let generic_forwards = outcomes[Outcome::RedirectForwardGeneric as usize].packets;
    let mut stats = InterfaceStats {
        name: name.into(),
        redirect_errors: errors(&TARGETS),
        transmit_errors: errors(&[
            ("forward", ErrorSite::DevmapTransmit),
            ("tx", ErrorSite::TxTransmit),
        ]),
        exceptions: EXCEPTIONS.map(String::from).into_iter().zip(events.exceptions).collect(),
        tx_sent: events.tx.accepted,
        tx_dropped: events.tx.dropped,
        tx_bulks: events.tx.bulks,
        unconfirmed: generic_forwards.saturating_sub(events.generic_forward_errors),
        ..InterfaceStats::default()
    };
    for (outcome, action, detail) in &OUTCOMES {
        let Traffic { packets, bytes } = outcomes[*outcome as usize];
        add(&mut stats.packets, action, packets);
        add(&mut stats.bytes, action, bytes);
        match detail {
            Detail::None => {}
            Detail::Reason(reason) => add(&mut stats.drops, reason, packets),
            Detail::Target(target) => add(&mut stats.redirects, target, packets),
            Detail::Fallback(target) => add(&mut stats.fallbacks, target, packets),
            Detail::NoTarget(target) => {
                add(&mut stats.drops, "no_target", packets);
                add(&mut stats.fallbacks, target, packets);
            }
        }
    }
    let bounces = || {
        let configured = snapshot.policy.interfaces.get_key_value(name);
        outcomes[Outcome::Tx as usize].packets > 0
            || configured
                .is_some_and(|(name, _)| snapshot.policy.actions_on(name).contains(&Action::Tx))
    };
    if snapshot.host.devices.get(name).is_some_and(|device| device.is_bond) && bounces() {
        stats.inexact = "tx on a bond cannot be told from other transmits".into();
    }
    stats
}

fn average(bulks: Bulks) -> f64 {
    (bulks.accepted + bulks.dropped) as f64 / bulks.bulks.max(1) as f64
}

fn transmit(interface: &str, egress: &str, counts: Bulks) -> TransmitStats {
    TransmitStats {
        interface: interface.into(),
        egress: egress.into(),
        sent: counts.accepted,
        dropped: counts.dropped,
        bulks: counts.bulks,
        bulk_average: average(counts),
    }
}

fn read_cpumap(snapshot: &Snapshot, stats: &mut Stats) -> io::Result<()> {
    let ledger = &snapshot.view.ledger;
    let cpus = || ledger.possible_cpus.iter().copied();
    for (to_cpu, thread) in cpus().zip(ledger.threads.get_all(0)?) {
        let pairs = cpus().zip(ledger.enqueues.get_all(to_cpu)?).filter(|(_, it)| it.bulks > 0);
        let before = stats.cpu_pairs.len();
        stats.cpu_pairs.extend(pairs.map(|(from_cpu, counts)| CpuPairStats {
            from_cpu,
            to_cpu,
            enqueued: counts.accepted,
            dropped: counts.dropped,
            bulks: counts.bulks,
            bulk_average: average(counts),
        }));
        let in_pool = snapshot.view.placement.pools.values().any(|cpus| cpus.contains(&to_cpu));
        if in_pool || thread.processed > 0 || stats.cpu_pairs.len() > before {
            stats.threads.push(ThreadStats {
                cpu: to_cpu,
                processed: thread.processed,
                alloc_failures: thread.alloc_failures,
                schedules: thread.schedules,
            });
        }
    }
    Ok(())
}

fn balance(snapshot: &Snapshot, stats: &mut Stats) {
    let mut total = Ledger::default();
    for (target, site) in TARGETS {
        let interfaces = || stats.interfaces.iter();
        let errors =
            interfaces().flat_map(|it| &it.redirect_errors).filter(|it| it.target == target);
        let mut ledger = Ledger {
            redirect: interfaces().filter_map(|it| it.redirects.get(target)).sum(),
            redirect_errors: errors.map(|error| error.packets).sum(),
            ..Ledger::default()
        };
        let tracepoint = if site == ErrorSite::RedirectCpu {
            ledger.cpumap_enqueued = stats.cpu_pairs.iter().map(|pair| pair.enqueued).sum();
            ledger.cpumap_dropped = stats.cpu_pairs.iter().map(|pair| pair.dropped).sum();
            "xdp_cpumap_enqueue"
        } else {
            ledger.devmap_sent = stats.transmits.iter().map(|pair| pair.sent).sum();
            ledger.devmap_dropped = stats.transmits.iter().map(|pair| pair.dropped).sum();
            ledger.unconfirmed = interfaces().map(|it| it.unconfirmed).sum();
            let inexact = interfaces().filter(|it| !it.inexact.is_empty());
            ledger.inexact.extend(inexact.map(|it| format!("{}: {}", it.name, it.inexact)));
            "xdp_devmap_xmit"
        };
        for name in [tracepoint, "xdp_redirect_err"] {
            if let Some(Some(_)) = snapshot.view.tracepoints.get(name) {
                ledger.inexact.push(format!("the tracepoint {name} is not attached"));
            }
        }
        close(&mut ledger);
        for (sum, part) in columns(&mut total).into_iter().zip(columns(&mut ledger)) {
            *sum += *part;
        }
        total.inexact.extend(ledger.inexact.iter().cloned());
        stats.target_ledgers.insert(target.into(), ledger);
    }
    total.inexact.sort();
    total.inexact.dedup();
    close(&mut total);
    stats.ledger = Some(total);
}

/// The redirects, and then their fates.
fn columns(ledger: &mut Ledger) -> [&mut u64; 8] {
    [
        &mut ledger.redirect,
        &mut ledger.cpumap_enqueued,
        &mut ledger.cpumap_dropped,
        &mut ledger.devmap_sent,
        &mut ledger.devmap_dropped,
        &mut ledger.xsk,
        &mut ledger.unconfirmed,
        &mut ledger.redirect_errors,
    ]
}

fn close(ledger: &mut Ledger) {
    let [redirect, fates @ ..] = columns(ledger).map(|count| *count);
    ledger.difference = redirect.wrapping_sub(fates.iter().sum()) as i64;
    ledger.balanced = ledger.difference == 0;
}
