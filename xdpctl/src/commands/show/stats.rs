//! `xdpctl stats`

use std::collections::BTreeMap;

use xdpd_proto::v1::{GetStatsRequest, Ledger, Stats};

use crate::client::Client;
use crate::failure::Result;
use crate::output::{Output, plain, row, section, table};
use crate::words::{ACTIONS, errno_meaning};

pub async fn show(mut client: Client, output: Output) -> Result {
    let stats = client.get_stats(GetStatsRequest { rules: output.is_json() }).await?.into_inner();
    Ok(output.show(&stats, |stats| [verdicts(stats), redirects(stats), ledger(stats)].concat())?)
}

fn by_action(name: impl ToString, counts: &BTreeMap<String, u64>) -> Vec<String> {
    let counts = ACTIONS.map(|action| counts.get(action).unwrap_or(&0).to_string());
    [name.to_string()].into_iter().chain(counts).collect()
}

fn verdicts(stats: &Stats) -> String {
    let header = |first| [first, "PASS", "DROP", "TX", "REDIRECT", "ABORTED", "PROGRAM"];
    let interfaces = || stats.interfaces.iter();
    let nonzero = |name: &str, counts: &BTreeMap<String, u64>| -> Vec<_> {
        counts
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(key, count)| row![name, key, count])
            .collect()
    };
    [
        section(
            "Packets by interface",
            &header("INTERFACE"),
            interfaces().map(|it| by_action(&it.name, &it.packets)),
        ),
        section(
            "Packets by receiving CPU",
            &header("CPU"),
            stats.cpus.iter().map(|it| by_action(it.cpu, &it.packets)),
        ),
        section(
            "Drops",
            &["INTERFACE", "REASON", "PACKETS"],
            interfaces().flat_map(|it| nonzero(&it.name, &it.drops)),
        ),
        section(
            "SYN cookies",
            &["INTERFACE", "SENT"],
            interfaces()
                .filter(|it| it.syncookies_sent > 0)
                .map(|it| row![it.name, it.syncookies_sent]),
        ),
        section(
            "Missing targets",
            &["INTERFACE", "TARGET", "PACKETS"],
            interfaces().flat_map(|it| nonzero(&it.name, &it.fallbacks)),
        ),
        section(
            "Exceptions",
            &["INTERFACE", "ACTION", "EVENTS"],
            interfaces().flat_map(|it| nonzero(&it.name, &it.exceptions)),
        ),
    ]
    .concat()
}

fn redirects(stats: &Stats) -> String {
    let average = |value: f64| format!("{value:.2}");
    let pairs = stats
        .cpu_pairs
        .iter()
        .map(|it| row![it.from_cpu, it.to_cpu, it.enqueued, it.dropped, average(it.bulk_average)]);
    let threads =
        stats.threads.iter().map(|it| row![it.cpu, it.processed, it.alloc_failures, it.schedules]);
    let transmits = stats
        .transmits
        .iter()
        .map(|it| row![it.interface, it.egress, it.sent, it.dropped, average(it.bulk_average)]);
    let pools = stats.pools.iter().flat_map(|pool| {
        pool.cpus
            .iter()
            .map(move |it| row![pool.name, pool.moves, it.cpu, it.buckets, average(it.share)])
    });
    let bounces = stats.interfaces.iter().filter(|it| it.tx_bulks > 0).map(|it| {
        row![
            it.name,
            it.tx_sent,
            it.tx_dropped,
            average((it.tx_sent + it.tx_dropped) as f64 / it.tx_bulks as f64)
        ]
    });
    let errors = stats.interfaces.iter().flat_map(|it| {
        let stages = [("redirect", &it.redirect_errors), ("transmit", &it.transmit_errors)];
        stages.into_iter().flat_map(move |(stage, errors)| {
            errors.iter().map(move |error| {
                row![
                    it.name,
                    error.target,
                    stage,
                    error.errno,
                    error.packets,
                    errno_meaning(&error.errno)
                ]
            })
        })
    });
    [
        section("cpumap queues", &["FROM", "TO", "ENQUEUED", "DROPPED", "BULK"], pairs),
        section("cpumap threads", &["CPU", "PROCESSED", "NO-MEMORY", "SCHEDULES"], threads),
        section("Adaptive pools", &["POOL", "MOVES", "CPU", "BUCKETS", "SHARE"], pools),
        section(
            "Spills",
            &["POOL", "PACKETS"],
            stats.spilled_packets.iter().map(|it| row![it.0, it.1]),
        ),
        section("devmap transmits", &["INTERFACE", "EGRESS", "SENT", "DROPPED", "BULK"], transmits),
        section("tx transmits", &["INTERFACE", "SENT", "DROPPED", "BULK"], bounces),
        section("Errors", &["INTERFACE", "TARGET", "STAGE", "ERRNO", "PACKETS", "MEANING"], errors),
    ]
    .concat()
}

fn ledger(stats: &Stats) -> String {
    let Some(total) = &stats.ledger else { return String::new() };
    let line = |name: &str, it: &Ledger| {
        let (delivered, dropped) =
            (it.cpumap_enqueued + it.devmap_sent + it.xsk, it.cpumap_dropped + it.devmap_dropped);
        row![
            name,
            it.redirect,
            delivered,
            dropped,
            it.unconfirmed,
            it.redirect_errors,
            it.difference
        ]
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
