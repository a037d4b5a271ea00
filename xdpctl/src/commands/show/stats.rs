//! `xdpctl stats`

use std::collections::BTreeMap;

use xdpd_proto::v1::{ErrorStats, GetStatsRequest, InterfaceStats, Ledger, Stats};

use crate::client::Address;
use crate::failure::Result;
use crate::output::{Output, plain, row, section, table};
use crate::words::{ACTIONS, errno_meaning};

pub async fn show(daemon: &Address, output: Output) -> Result {
    let request = GetStatsRequest { rules: output.is_json() };
    let stats = daemon.connect().await?.get_stats(request).await?.into_inner();
    Ok(output.show(&stats, |stats| [verdicts(stats), redirects(stats), ledger(stats)].concat())?)
}

fn by_action(name: impl ToString, counts: &BTreeMap<String, u64>) -> Vec<String> {
    let counts = ACTIONS.map(|action| counts.get(action).unwrap_or(&0).to_string());
    [name.to_string()].into_iter().chain(counts).collect()
}

fn verdicts(stats: &Stats) -> String {
    let header = |first| [first, "PASS", "DROP", "TX", "REDIRECT", "ABORTED", "PROGRAM"];
    let interfaces = || stats.interfaces.iter();
    let by_interface = interfaces().map(|interface| by_action(&interface.name, &interface.packets));
    let by_cpu = stats.cpus.iter().map(|cpu| by_action(cpu.cpu, &cpu.packets));
    let cookies = interfaces().filter(|interface| interface.syncookies_sent > 0);
    let cookies = cookies.map(|interface| row![interface.name, interface.syncookies_sent]);
    let challenges = interfaces().flat_map(|interface| {
        let sent = interface.challenges_sent.iter().filter(|(_, sent)| **sent > 0);
        let passed = |kind| interface.challenges_passed.get(kind).unwrap_or(&0);
        sent.map(move |(kind, sent)| row![interface.name, kind, sent, passed(kind)])
    });
    let nonzero = |name: &str, counts: &BTreeMap<String, u64>| -> Vec<_> {
        let counted = counts.iter().filter(|(_, count)| **count > 0);
        counted.map(|(key, count)| row![name, key, count]).collect()
    };
    let drops = interfaces().flat_map(|interface| nonzero(&interface.name, &interface.drops));
    let missing = interfaces().flat_map(|interface| nonzero(&interface.name, &interface.fallbacks));
    let exceptions =
        interfaces().flat_map(|interface| nonzero(&interface.name, &interface.exceptions));
    [
        section("Packets by interface", &header("INTERFACE"), by_interface),
        section("Packets by receiving CPU", &header("CPU"), by_cpu),
        section("Drops", &["INTERFACE", "REASON", "PACKETS"], drops),
        section("SYN cookies", &["INTERFACE", "SENT"], cookies),
        section("Challenges", &["INTERFACE", "KIND", "SENT", "PASSED"], challenges),
        section("Missing targets", &["INTERFACE", "TARGET", "PACKETS"], missing),
        section("Exceptions", &["INTERFACE", "ACTION", "EVENTS"], exceptions),
    ]
    .concat()
}

fn redirects(stats: &Stats) -> String {
    let average = |value: f64| format!("{value:.2}");
    let pairs = stats.cpu_pairs.iter().map(|pair| {
        row![pair.from_cpu, pair.to_cpu, pair.enqueued, pair.dropped, average(pair.bulk_average)]
    });
    let threads = stats
        .threads
        .iter()
        .map(|thread| row![thread.cpu, thread.processed, thread.alloc_failures, thread.schedules]);
    let transmits = stats.transmits.iter().map(|pair| {
        row![pair.interface, pair.egress, pair.sent, pair.dropped, average(pair.bulk_average)]
    });
    let pools = stats.pools.iter().flat_map(|pool| {
        pool.cpus
            .iter()
            .map(move |cpu| row![pool.name, pool.moves, cpu.cpu, cpu.buckets, average(cpu.share)])
    });
    let spills = stats.spilled_packets.iter().map(|(pool, packets)| row![pool, packets]);
    let bouncing = stats.interfaces.iter().filter(|interface| interface.tx_bulks > 0);
    let bounces = bouncing.map(|InterfaceStats { name, tx_sent, tx_dropped, tx_bulks, .. }| {
        row![name, tx_sent, tx_dropped, average((tx_sent + tx_dropped) as f64 / *tx_bulks as f64)]
    });
    let errors = stats.interfaces.iter().flat_map(|interface| {
        let stages =
            [("redirect", &interface.redirect_errors), ("transmit", &interface.transmit_errors)];
        stages.into_iter().flat_map(move |(stage, errors)| {
            errors.iter().map(move |ErrorStats { target, errno, packets }| {
                row![interface.name, target, stage, errno, packets, errno_meaning(errno)]
            })
        })
    });
    [
        section("cpumap queues", &["FROM", "TO", "ENQUEUED", "DROPPED", "BULK"], pairs),
        section("cpumap threads", &["CPU", "PROCESSED", "NO-MEMORY", "SCHEDULES"], threads),
        section("Adaptive pools", &["POOL", "MOVES", "CPU", "BUCKETS", "SHARE"], pools),
        section("Spills", &["POOL", "PACKETS"], spills),
        section("devmap transmits", &["INTERFACE", "EGRESS", "SENT", "DROPPED", "BULK"], transmits),
        section("tx transmits", &["INTERFACE", "SENT", "DROPPED", "BULK"], bounces),
        section("Errors", &["INTERFACE", "TARGET", "STAGE", "ERRNO", "PACKETS", "MEANING"], errors),
    ]
    .concat()
}

fn ledger(stats: &Stats) -> String {
    let Some(total) = &stats.ledger else { return String::new() };
    let line = |name: &str, ledger: &Ledger| {
        let Ledger { redirect, unconfirmed, redirect_errors, difference, .. } = ledger;
        let delivered = ledger.cpumap_enqueued + ledger.devmap_sent + ledger.xsk;
        let dropped = ledger.cpumap_dropped + ledger.devmap_dropped;
        row![name, redirect, delivered, dropped, unconfirmed, redirect_errors, difference]
    };
    let targets = stats.target_ledgers.iter().map(|(name, ledger)| line(name, ledger));
    let header =
        ["TARGET", "REDIRECT", "ACCEPTED", "DROPPED", "UNCONFIRMED", "ERRORS", "DIFFERENCE"];
    let verdict = match (total.inexact.is_empty(), total.balanced) {
        (false, _) => format!("The ledger is inexact: {}.", plain(&total.inexact.join("; "))),
        (true, true) => "The ledger is balanced.".into(),
        (true, false) => format!(
            "The ledger is off by {}, as it is while packets are in flight.",
            total.difference
        ),
    };
    format!("Ledger\n{}{verdict}\n", table(&header, targets.chain([line("total", total)])))
}
