//! Reads the counters.

use std::collections::BTreeMap;
use std::io;

use itertools::Itertools;
use xdpd_abi::ledger::{
    Bulks, DEVICE_SLOTS, ERRNOS, ErrorSite, Events, Marks, Outcomes, RETIRED_SLOT, Traffic,
};
use xdpd_abi::outcomes::{Detail, Outcome, Verdict};
use xdpd_abi::sources::challenge::{self, Kind};
use xdpd_proto::v1::{
    CpuPairStats, CpuShare, CpuStats, ErrorStats, InterfaceStats, PoolStats, RuleStats, Stats,
    ThreadStats, TransmitStats,
};

use super::ledger::balance;
use crate::engine::Snapshot;
use xdpd_dataplane::sum;
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{Action, ForwardBalance, Time};

pub const TARGETS: [(&str, ErrorSite); 4] = [
    ("cpu", ErrorSite::RedirectCpu),
    ("forward", ErrorSite::RedirectForward),
    ("route", ErrorSite::RedirectRoute),
    ("xsk", ErrorSite::RedirectXsk),
];
const TRANSMITS: [(&str, ErrorSite); 2] =
    [("forward", ErrorSite::DevmapTransmit), ("tx", ErrorSite::TxTransmit)];
/// Indexed by the number of the XDP action.
const EXCEPTIONS: [&str; 6] = ["aborted", "drop", "pass", "tx", "redirect", "other"];

pub fn errno_names() -> impl Iterator<Item = &'static str> {
    ERRNOS.iter().map(|&(_, name)| name).chain(["other"])
}

/// The counts of the rule at a position in the policy.
pub fn rule(snapshot: &Snapshot, position: usize) -> Result<RuleStats> {
    let (rule, ledger) = (&snapshot.policy.rules[position], &snapshot.view.ledger);
    let name = rule.name.to_string();
    let Some(&slot) = snapshot.view.placement.rule_slots.get(position) else {
        return Ok(RuleStats { name, ..RuleStats::default() });
    };
    let read = || {
        // Read the rate-limited count first, so that it never exceeds the matched count.
        let limited_packets =
            ledger.rule_limited.get().map_or(Ok(0), |counters| counters.total(slot))?;
        let Traffic { packets, bytes } = ledger.rule_traffic.total(slot)?;
        io::Result::Ok(RuleStats { name, packets, bytes, limited_packets })
    };
    read().context("cannot read a rule's counters")
}

/// Reads all counters, and those of the rules at the positions in `rules`.
pub fn stats(snapshot: &Snapshot, rules: impl IntoIterator<Item = usize>) -> Result<Stats> {
    let mut stats =
        Stats { time_ms: Time::now().millis(), pools: pools(snapshot), ..Stats::default() };
    read_interfaces(snapshot, &mut stats)
        .and_then(|()| read_cpumap(snapshot, &mut stats))
        .context("cannot read the counters")?;
    stats.rules = rules.into_iter().map(|position| rule(snapshot, position)).try_collect()?;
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
            for outcome in Outcome::ALL {
                let packets = outcomes[outcome.counter()].packets;
                add(&mut cpu.packets, outcome.verdict().word(), packets);
            }
        }
        // Attempts are read before errors, so their difference is never too high.
        let (outcomes, events) = (sum(per_cpu), ledger.events.total(slot)?);
        let has_counts = bytemuck::bytes_of(&outcomes).iter().any(|&byte| byte != 0);
        if has_counts || snapshot.policy.interfaces.contains_key(name) {
            let Marks { set: marks_set, delivered: marks_delivered } =
                sum(ledger.marks.get_all(slot)?);
            let counts = interface(snapshot, name, &outcomes, &events);
            let (challenges_sent, challenges_passed) =
                challenges(&outcomes, sum(ledger.challenges.get_all(slot)?));
            stats.interfaces.push(InterfaceStats {
                marks_set,
                marks_delivered,
                challenges_sent,
                challenges_passed,
                ..counts
            });
        }
        if events.other_egress.bulks > 0 {
            stats.transmits.push(transmit(name, "(other)", events.other_egress));
        }
    }
    stats.cpus.retain(|cpu| {
        snapshot.host.online_cpus.contains(&cpu.cpu) || cpu.packets.values().any(|&n| n > 0)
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

/// Returns the challenges that were sent, and those that were passed, by kind.
fn challenges(
    outcomes: &Outcomes,
    counts: challenge::Counts,
) -> (BTreeMap<String, u64>, BTreeMap<String, u64>) {
    let count = |outcome: Outcome| outcomes[outcome.counter()].packets;
    let sent = |kind| match kind {
        Kind::Cookie => counts.cookies_sent,
        Kind::SynProof => count(Outcome::SynProof),
        Kind::Truncated => count(Outcome::Truncated),
        Kind::SecondTry => count(Outcome::DropChallenge),
    };
    let word = |kind: Kind| kind.word().to_owned();
    Kind::ALL
        .into_iter()
        .map(|kind| ((word(kind), sent(kind)), (word(kind), counts.passed[kind as usize])))
        .unzip()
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
    let count = |outcome: Outcome| outcomes[outcome.counter()].packets;
    let generic = count(Outcome::RedirectForwardGeneric) + count(Outcome::RedirectRouteGeneric);
    let mut stats = InterfaceStats {
        name: name.into(),
        redirect_errors: errors(&TARGETS),
        transmit_errors: errors(&TRANSMITS),
        exceptions: EXCEPTIONS.map(String::from).into_iter().zip(events.exceptions).collect(),
        tx_sent: events.tx.accepted,
        tx_dropped: events.tx.dropped,
        tx_bulks: events.tx.bulks,
        unconfirmed: generic.saturating_sub(events.generic_errors),
        xsk: count(Outcome::RedirectXsk)
            .saturating_sub(events.errors[ErrorSite::RedirectXsk as usize].iter().sum()),
        syncookies_sent: count(Outcome::SynCookie),
        mark_failures: events.mark_failures,
        ..InterfaceStats::default()
    };
    for outcome in Outcome::ALL {
        let action = outcome.verdict().word();
        let Traffic { packets, bytes } = outcomes[outcome.counter()];
        add(&mut stats.packets, action, packets);
        add(&mut stats.bytes, action, bytes);
        match outcome.detail() {
            Detail::None | Detail::Reply(_) => {}
            Detail::Reason(reason) => add(&mut stats.drops, reason, packets),
            Detail::Target(target) => add(&mut stats.redirects, target, packets),
            Detail::Fallback(target) => add(&mut stats.fallbacks, target, packets),
            Detail::NoTarget(target) => {
                add(&mut stats.drops, "no_target", packets);
                add(&mut stats.fallbacks, target, packets);
            }
        }
    }
    let configured = snapshot.policy.interfaces.get_key_value(name);
    let actions = configured.map(|(name, _)| snapshot.policy.actions_on(name)).unwrap_or_default();
    let is_broadcast = |action: &&Action| matches!(action, Action::Forward(name) if snapshot.policy.forwards[name].balance() == ForwardBalance::Broadcast);
    let has_sent_back = stats.packets[Verdict::Tx.word()] + count(Outcome::DropReject) > 0;
    let is_bond = snapshot.host.device(name).is_some_and(|device| device.is_bond);
    if count(Outcome::RedirectBroadcast) > 0 || actions.iter().any(is_broadcast) {
        stats.inexact = "broadcast copies cannot be told from other transmits".into();
    } else if is_bond && (has_sent_back || actions.contains(&Action::Tx)) {
        stats.inexact = "tx on a bond cannot be told from other transmits".into();
    } else if count(Outcome::Program) > 0 {
        stats.inexact = "another program's redirects cannot be told from those of xdpd".into();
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
    for (pool, &slot) in &snapshot.view.placement.spill_slots {
        stats.spilled_packets.insert(pool.to_string(), sum(ledger.spills.get_all(slot)?));
    }
    let cpus = || ledger.possible_cpus.iter().copied();
    for (to_cpu, thread) in cpus().zip(ledger.threads.get_all(0)?) {
        let pairs = cpus()
            .zip(ledger.offers.get_all(to_cpu)?.into_iter().map(|offer| offer.counts))
            .filter(|(_, counts)| counts.bulks > 0);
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

fn pools(snapshot: &Snapshot) -> Vec<PoolStats> {
    let (steering, placement) = (&snapshot.view.ledger.steering, &snapshot.view.placement);
    let pools = placement.steering_slots.iter().map(|(name, &slot)| {
        let rates = steering.rates.lock().get(name).cloned().unwrap_or_default();
        let total: f64 = rates.values().sum();
        let buckets = steering.read(slot).iter().counts_by(|bucket| bucket.cpu());
        let cpus = placement.pools[name].iter().map(|cpu| CpuShare {
            cpu: *cpu,
            buckets: buckets.get(cpu).map_or(0, |&count| count as u32),
            share: rates.get(cpu).filter(|_| total >= 1.0).map_or(0.0, |rate| rate / total),
        });
        PoolStats { name: name.to_string(), moves: steering.moves(slot), cpus: cpus.collect() }
    });
    pools.collect()
}
