//! Turns two readings of the counters into rates.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use itertools::Itertools;
use xdpd_proto::v1::{ErrorStats, InterfaceStats, Stats};

use super::table::Cell::{self, Amount};
use super::table::{Row, Table};
use crate::words::{ACTIONS, abbreviate, counted, errno_meaning, packets_and_bits};

/// What happened in one interval, per second.
pub struct Rates {
    pub time_ms: i64,
    pub packets: f64,
    pub bits: f64,
    pub redirects: f64,
    /// Redirected packets that did not arrive.
    pub lost: f64,
    /// The attacks that the guard is dealing with, or else the floods that stand out.
    pub attacks: Vec<Attack>,
    /// Interfaces; rules and sources; queues and threads; transmits and drops; errors; traffic;
    /// victims.
    pub tables: [Table; 10],
}

pub struct Attack {
    pub interface: String,
    /// Empty if it is not known.
    pub destination: String,
    /// False if it may be real traffic.
    pub is_sure: bool,
    /// What is being done about the attack, or could be.
    pub summary: String,
}

impl Rates {
    /// Returns `None` if the clock was set back.
    pub fn between(before: &Stats, now: &Stats) -> Option<Self> {
        let seconds = (now.time_ms - before.time_ms) as f64 / 1000.0;
        let interval = (seconds > 0.0).then_some(Interval { before, now, seconds })?;
        let total = |count: fn(&Stats) -> u64| interval.rate(count(before), count(now));
        Some(Self {
            time_ms: now.time_ms,
            packets: total(|stats| {
                stats.interfaces.iter().flat_map(|interface| interface.packets.values()).sum()
            }),
            bits: total(|stats| {
                stats.interfaces.iter().flat_map(|interface| interface.bytes.values()).sum()
            }) * 8.0,
            redirects: total(|stats| stats.ledger.as_ref().map_or(0, |ledger| ledger.redirect)),
            lost: total(lost),
            attacks: attacks(now),
            tables: [
                interval.interfaces(),
                interval.rules(),
                interval.sources(),
                interval.queues(),
                interval.threads(),
                interval.transmits(),
                interval.drops(),
                interval.errors(),
                interval.traffic(),
                victims(now),
            ],
        })
    }
}

fn attacks(stats: &Stats) -> Vec<Attack> {
    let largest = stats.attacks.iter().sorted_by_key(|attack| Reverse(attack.packets_per_second));
    let guarded = largest.map(|attack| {
        let rules = counted(attack.rules.iter().filter(|rule| rule.active).count() as u64, "rule");
        let peak = abbreviate(attack.peak_packets_per_second as f64);
        let state = if attack.enforced { "in force" } else { "proposed" };
        let summary = format!("up to {peak} pkt/s, {rules} {state}. Run xdpctl guard status.");
        let (interface, destination) = (attack.interface.clone(), attack.destination.clone());
        Attack { interface, destination, is_sure: !attack.rules.is_empty(), summary }
    });
    let unguarded = stats.traffic.iter().flat_map(|traffic| {
        let floods = traffic.suggestions.iter().filter(|suggestion| suggestion.flood);
        let floods = floods
            .filter(|flood| stats.attacks.iter().all(|attack| attack.interface != flood.interface));
        floods.take(1).map(|flood| {
            let rate = abbreviate(flood.packets as f64 / traffic.seconds);
            let summary = format!("{rate} pkt/s of it pass. Run xdpctl traffic.");
            Attack {
                interface: flood.interface.clone(),
                destination: String::new(),
                is_sure: flood.safe,
                summary,
            }
        })
    });
    guarded.chain(unguarded).collect()
}

fn victims(stats: &Stats) -> Table {
    let rows = stats.attacks.iter().filter(|attack| !attack.destination.is_empty()).map(|attack| {
        let [rate, bits] =
            [attack.packets_per_second, attack.bits_per_second].map(|rate| rate as f64);
        let network = if attack.network.is_empty() { "-" } else { &attack.network };
        let cells = vec![
            Cell::text(&attack.destination),
            Cell::text(network),
            Amount(rate),
            Amount(bits),
            Cell::text(attack.evidence.join(",")),
            Cell::text(attack.id),
        ];
        Row { cells, rate, is_losing: false }
    });
    let columns = &[
        ("VICTIM", "victim"),
        ("NETWORK", "network"),
        ("PKT/S", "pps"),
        ("BIT/S", "bps"),
        ("EVIDENCE", "evidence"),
        ("ID", "id"),
    ];
    busiest(columns, rows)
}

fn lost(stats: &Stats) -> u64 {
    let ledger = stats.ledger.iter();
    let refused =
        ledger.map(|ledger| ledger.cpumap_dropped + ledger.devmap_dropped + ledger.redirect_errors);
    let congested =
        stats.interfaces.iter().filter_map(|interface| interface.drops.get("congestion").copied());
    refused.chain(congested).chain(stats.threads.iter().map(|thread| thread.alloc_failures)).sum()
}

struct Interval<'a> {
    before: &'a Stats,
    now: &'a Stats,
    seconds: f64,
}

/// The rates of some counters under one key, and the total of the first counter.
struct Change<K, const N: usize> {
    key: K,
    rates: [f64; N],
    total: u64,
}

impl<'a> Interval<'a> {
    /// A counter that fell has been reset, and gets a rate of zero for this interval.
    fn rate(&self, before: u64, now: u64) -> f64 {
        now.saturating_sub(before) as f64 / self.seconds
    }

    /// Computes the rates of the counters that `list` selects. Keys with only zeros are left out.
    fn changes<K: Hash + Eq, const N: usize, I: Iterator<Item = (K, [u64; N])>>(
        &self,
        list: impl Fn(&'a Stats) -> I,
    ) -> impl Iterator<Item = Change<K, N>> {
        let before: HashMap<K, [u64; N]> = list(self.before).collect();
        list(self.now).filter(|(_, counts)| *counts != [0; N]).map(move |(key, counts)| {
            let earlier = before.get(&key).unwrap_or(&[0; N]);
            let rates = std::array::from_fn(|i| self.rate(earlier[i], counts[i]));
            Change { key, rates, total: counts[0] }
        })
    }

    fn interfaces(&self) -> Table {
        let changes = self.changes(|stats| {
            stats.interfaces.iter().flat_map(|interface| {
                let count = |counts: &BTreeMap<_, u64>, key| counts.get(key).copied().unwrap_or(0);
                let InterfaceStats { name, packets, bytes, .. } = interface;
                ACTIONS
                    .map(|action| ((name, action), [count(packets, action), count(bytes, action)]))
            })
        });
        let rows = changes.map(|Change { key: (name, action), rates: [rate, bytes], .. }| Row {
            cells: vec![Cell::text(name), Cell::text(action), Amount(rate), Amount(bytes * 8.0)],
            rate,
            is_losing: action == "aborted" && rate > 0.0,
        });
        let columns =
            &[("INTERFACE", "interface"), ("ACTION", "action"), ("PKT/S", "pps"), ("BIT/S", "bps")];
        steady(columns, rows)
    }

    fn rules(&self) -> Table {
        let changes =
            self.changes(|stats| stats.rules.iter().map(|rule| (&rule.name, [rule.packets])));
        let rows = changes.map(|Change { key, rates: [rate], total }| {
            let cells = vec![Cell::text(key), Amount(rate), Amount(total as f64)];
            Row { cells, rate, is_losing: false }
        });
        busiest(&[("RULE", "rule"), ("PKT/S", "pps"), ("TOTAL", "total")], rows)
    }

    fn sources(&self) -> Table {
        let rows = self.now.dropped_sources.iter().map(|source| {
            let rate = self.rate(0, source.packets);
            Row { cells: vec![Cell::text(&source.address), Amount(rate)], rate, is_losing: false }
        });
        busiest(&[("DROPPED SOURCE", "source"), ("PKT/S", "pps")], rows)
    }

    /// The commonest value of each match field comes first, since the screen has few lines.
    fn traffic(&self) -> Table {
        let breakdowns = self.now.traffic.iter().flat_map(|traffic| &traffic.breakdowns);
        let ranked = breakdowns.flat_map(|breakdown| {
            breakdown.rows.iter().enumerate().map(|(rank, row)| (rank, &breakdown.field, row))
        });
        let rows = ranked.sorted_by_key(|&(rank, ..)| rank).map(|(_, field, row)| {
            let volume = row.volume.unwrap_or_default();
            let amounts = packets_and_bits(volume).map(|count| Amount(self.rate(0, count)));
            let cells =
                [Cell::text(field), Cell::text(&row.value)].into_iter().chain(amounts).collect();
            let rate = self.rate(0, volume.packets());
            Row { cells, rate, is_losing: false }
        });
        let columns = &[
            ("TRAFFIC", "traffic"),
            ("VALUE", "value"),
            ("PASS PKT/S", "passed_pps"),
            ("PASS BIT/S", "passed_bps"),
            ("DROP PKT/S", "dropped_pps"),
            ("DROP BIT/S", "dropped_bps"),
        ];
        Table { columns, rows: rows.collect() }
    }

    fn queues(&self) -> Table {
        let changes = self.changes(|stats| {
            let pairs = stats.cpu_pairs.iter();
            pairs.map(|pair| {
                ((pair.from_cpu, pair.to_cpu), [pair.enqueued, pair.dropped, pair.bulks])
            })
        });
        let columns =
            &[("CPU QUEUE", "queue"), ("PKT/S", "pps"), ("LOST/S", "lost"), ("BULK", "bulk")];
        steady(columns, changes.map(handover))
    }

    fn threads(&self) -> Table {
        let changes = self.changes(|stats| {
            stats.threads.iter().map(|thread| {
                (thread.cpu, [thread.processed, thread.alloc_failures, thread.schedules])
            })
        });
        let rows = changes.map(|Change { key, rates: [rate, lost, schedules], .. }| {
            let cells = vec![Cell::text(key), Amount(rate), Amount(lost), Amount(schedules)];
            Row { cells, rate, is_losing: lost > 0.0 }
        });
        let columns = &[
            ("CPU THREAD", "thread"),
            ("PKT/S", "pps"),
            ("LOST/S", "lost"),
            ("SCHED/S", "schedules"),
        ];
        steady(columns, rows)
    }

    fn transmits(&self) -> Table {
        let changes = self.changes(|stats| {
            let transmits = stats.transmits.iter();
            let forwards = transmits.map(|pair| {
                ((&*pair.interface, &*pair.egress), [pair.sent, pair.dropped, pair.bulks])
            });
            let interfaces = stats.interfaces.iter();
            forwards.chain(interfaces.map(|link| {
                ((&*link.name, "(tx)"), [link.tx_sent, link.tx_dropped, link.tx_bulks])
            }))
        });
        let columns =
            &[("TRANSMIT", "transmit"), ("PKT/S", "pps"), ("LOST/S", "lost"), ("BULK", "bulk")];
        steady(columns, changes.map(handover))
    }

    fn drops(&self) -> Table {
        let changes = self.changes(|stats| {
            stats.interfaces.iter().flat_map(|interface| {
                interface.drops.iter().map(|(reason, &count)| ((&interface.name, reason), [count]))
            })
        });
        let rows = changes.map(|Change { key: (name, reason), rates: [rate], .. }| Row {
            cells: vec![Cell::text(name), Cell::text(reason), Amount(rate)],
            rate,
            is_losing: matches!(&**reason, "no_target" | "congestion") && rate > 0.0,
        });
        busiest(&[("DROPS", "drops"), ("REASON", "reason"), ("PKT/S", "pps")], rows)
    }

    fn errors(&self) -> Table {
        let changes = self.changes(|stats| stats.interfaces.iter().flat_map(errors));
        let rows = changes.map(|Change { key: (name, target, errno), rates: [rate], total }| {
            let mut cells = vec![Cell::text(name), Cell::text(target), Cell::text(errno)];
            cells.extend([Amount(rate), Amount(total as f64), Cell::text(errno_meaning(errno))]);
            Row { cells, rate, is_losing: rate > 0.0 }
        });
        let columns = &[
            ("ERRORS", "errors"),
            ("TARGET", "target"),
            ("ERRNO", "errno"),
            ("PKT/S", "pps"),
            ("TOTAL", "total"),
            ("MEANING", "meaning"),
        ];
        busiest(columns, rows)
    }
}

/// Sums an interface's redirect errors and transmit errors by target and errno.
fn errors(interface: &InterfaceStats) -> impl Iterator<Item = ((&str, &str, &str), [u64; 1])> {
    let mut sums = BTreeMap::new();
    let all = interface.redirect_errors.iter().chain(&interface.transmit_errors);
    for ErrorStats { target, errno, packets } in all {
        sums.entry((&*interface.name, &**target, &**errno)).or_insert([0])[0] += packets;
    }
    sums.into_iter()
}

/// Makes the row for packets that are handed in bulks from one CPU or device to another.
fn handover<T: std::fmt::Display>(change: Change<(T, T), 3>) -> Row {
    let Change { key: (from, to), rates: [taken, lost, bulks], .. } = change;
    let bulk = Cell::Bulk((bulks > 0.0).then(|| (taken + lost) / bulks));
    let cells = vec![Cell::text(format!("{from}->{to}")), Amount(taken), Amount(lost), bulk];
    Row { cells, rate: taken + lost, is_losing: lost > 0.0 }
}

type Columns = &'static [(&'static str, &'static str)];

/// Keeps the order, but puts rows with loss first and idle rows last, as the screen has few lines.
fn steady(columns: Columns, rows: impl Iterator<Item = Row>) -> Table {
    Table { columns, rows: rows.sorted_by_key(|row| (!row.is_losing, row.rate == 0.0)).collect() }
}

fn busiest(columns: Columns, rows: impl Iterator<Item = Row>) -> Table {
    let order = |a: &Row, b: &Row| b.is_losing.cmp(&a.is_losing).then(b.rate.total_cmp(&a.rate));
    Table { columns, rows: rows.sorted_by(order).collect() }
}
