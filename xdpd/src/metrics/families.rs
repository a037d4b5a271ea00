//! Turns the counters and the status into Prometheus metrics.

use std::collections::HashMap;

use prometheus::{GaugeVec, IntCounterVec, IntGaugeVec, Opts, Registry, Result, TextEncoder};
use xdpd_abi::outcomes::Verdict;
use xdpd_policy::Time;
use xdpd_proto::v1::{Feed, GuardStatus, Stats, Status};

use crate::report::{TARGETS, errno_names};

/// One scrape's metrics. The kernel keeps the counts, so each scrape fills a new registry.
struct Page(Registry);

type Row<'a, const LABELS: usize> = ([&'a str; LABELS], u64);

impl Page {
    /// Rows with equal labels add up.
    fn counter<'a, const LABELS: usize>(
        &self,
        (name, help): (&str, &str),
        labels: [&str; LABELS],
        rows: impl IntoIterator<Item = Row<'a, LABELS>>,
    ) -> Result<()> {
        let family = IntCounterVec::new(Opts::new(format!("xdpd_{name}_total"), help), &labels)?;
        for (values, count) in rows {
            family.get_metric_with_label_values(&values)?.inc_by(count);
        }
        self.0.register(Box::new(family))
    }

    fn gauge<'a, const LABELS: usize>(
        &self,
        (name, help): (&str, &str),
        labels: [&str; LABELS],
        rows: impl IntoIterator<Item = Row<'a, LABELS>>,
    ) -> Result<()> {
        let family = IntGaugeVec::new(Opts::new(format!("xdpd_{name}"), help), &labels)?;
        for (values, value) in rows {
            family.get_metric_with_label_values(&values)?.set(value as i64);
        }
        self.0.register(Box::new(family))
    }
}

/// Defines a counter: its name, help and labels, and its rows from the items of a list.
macro_rules! counters {
    ($page:ident, $items:expr, |$item:pat_param| $labels:tt $values:tt: $($name:literal, $help:literal => $count:expr;)+) => {$(
        $page.counter(($name, $help), $labels, $items.iter().map(|$item| ($values, $count)))?;
    )+};
}

pub fn render(stats: &Stats, status: &Status, guard: &GuardStatus) -> Result<String> {
    let page = Page(Registry::new());
    interfaces(&page, stats)?;
    redirects(&page, stats)?;
    gauges(&page, status)?;
    attacks(&page, guard)?;
    sources(&page, status)?;
    TextEncoder::new().encode_to_string(&page.0.gather())
}

fn interfaces(page: &Page, stats: &Stats) -> Result<()> {
    macro_rules! by_key {
        ($($name:literal, $help:literal, $label:literal => $field:ident;)+) => {$(
            let rows = stats.interfaces.iter().flat_map(|interface| {
                interface.$field.iter().map(|(key, &count)| ([&*interface.name, key], count))
            });
            page.counter(($name, $help), ["interface", $label], rows)?;
        )+};
    }
    by_key! {
        "packets", "Packets by the action taken.", "action" => packets;
        "bytes", "Frame bytes by the action taken.", "action" => bytes;
        "dropped_packets", "Packets that the policy dropped, by reason.", "reason" => drops;
        "redirects", "Packets redirected, by kind of target.", "target" => redirects;
        "redirect_fallbacks", "Packets whose redirect target was missing.", "target" => fallbacks;
        "exceptions", "xdp_exception events, by the action that failed.", "action" => exceptions;
        "challenges_sent", "Strangers' packets that were challenged, by kind.", "kind" => challenges_sent;
        "challenges_passed", "Challenges that a stranger passed, by kind.", "kind" => challenges_passed;
    }
    counters! { page, stats.interfaces, |interface| ["interface"] [&*interface.name]:
        "tx_sent_packets", "Frames sent back out, where the driver reports it." => interface.tx_sent;
        "tx_dropped_packets", "Frames that could not be sent back out." => interface.tx_dropped;
        "tx_bulks", "Bulks of frames to be sent back out." => interface.tx_bulks;
        "unconfirmed_packets", "Forwards in generic mode, which raise no event." => interface.unconfirmed;
        "xsk_packets", "Packets given to an AF_XDP socket." => interface.xsk;
        "mark_failures", "Packets that lost their mark for want of metadata." => interface.mark_failures;
        "marks_set", "Packets whose mark was put in their metadata." => interface.marks_set;
        "marks_delivered", "Packets whose mark reached the kernel's stack." => interface.marks_delivered;
        "syncookies_sent", "SYNs that XDP answered with a cookie." => interface.syncookies_sent;
    }
    counters! { page, stats.rules, |rule| ["rule"] [&*rule.name]:
        "rule_packets", "Packets that a rule matched." => rule.packets;
        "rule_bytes", "Frame bytes that a rule matched." => rule.bytes;
        "rule_limited_packets", "Packets that were over one of a rule's limits." => rule.limited_packets;
    }

    let zeros = |targets: Vec<&'static str>| {
        stats.interfaces.iter().flat_map(move |interface| {
            let targets = targets.clone().into_iter();
            targets.flat_map(move |target| {
                errno_names().map(move |errno| ([&*interface.name, target, errno], 0))
            })
        })
    };
    macro_rules! errors {
        ($($name:literal, $help:literal, $targets:expr => $field:ident;)+) => {$(
            let rows = stats.interfaces.iter().flat_map(|interface| {
                interface.$field.iter().map(|error| ([&*interface.name, &error.target, &error.errno], error.packets))
            });
            page.counter(($name, $help), ["interface", "target", "errno"], rows.chain(zeros($targets)))?;
        )+};
    }
    errors! {
        "redirect_errors", "Redirects that the kernel refused.", TARGETS.map(|target| target.0).into() => redirect_errors;
        "transmit_errors", "Frames that a driver refused, which count as dropped too.", vec!["forward", "tx"] => transmit_errors;
    }
    Ok(())
}

fn redirects(page: &Page, stats: &Stats) -> Result<()> {
    let cpus =
        stats.cpus.iter().map(|cpu| cpu.cpu).chain(stats.threads.iter().map(|thread| thread.cpu));
    let names: HashMap<u32, String> = cpus.map(|cpu| (cpu, cpu.to_string())).collect();
    let name = |cpu: u32| names.get(&cpu).map_or("", String::as_str);

    let rows = stats.cpus.iter().flat_map(|cpu| {
        Verdict::WORDS
            .map(|action| ([name(cpu.cpu), action], cpu.packets.get(action).copied().unwrap_or(0)))
    });
    page.counter(("cpu_packets", "Packets by receiving CPU and action."), ["cpu", "action"], rows)?;
    let queued = |cpu: u32| stats.cpu_pairs.iter().filter(move |pair| pair.to_cpu == cpu);
    counters! { page, stats.threads, |thread| ["cpu"] [name(thread.cpu)]:
        "cpumap_enqueued_packets", "Packets queued for a CPU." => queued(thread.cpu).map(|pair| pair.enqueued).sum();
        "cpumap_dropped_packets", "Packets lost at a CPU's full queue." => queued(thread.cpu).map(|pair| pair.dropped).sum();
        "cpumap_bulks", "Bulks of packets offered to a CPU's queue." => queued(thread.cpu).map(|pair| pair.bulks).sum();
        "cpumap_processed_packets", "Packets that a CPU took from its queue." => thread.processed;
        "cpumap_alloc_failures", "Packets then lost for want of memory." => thread.alloc_failures;
        "cpumap_schedules", "Times that a cpumap thread slept or yielded." => thread.schedules;
    }
    counters! { page, stats.pools, |pool| ["pool"] [&*pool.name]:
        "pool_moves", "Buckets that an adaptive pool has moved." => pool.moves;
    }
    counters! { page, stats.spilled_packets, |spilled| ["pool"] [&**spilled.0]:
        "pool_spilled_packets", "Packets that went to another CPU, since their own had no room." => *spilled.1;
    }
    let members = || {
        stats.pools.iter().flat_map(|pool| {
            pool.cpus.iter().map(|member| ([&*pool.name, name(member.cpu)], member))
        })
    };
    let buckets = members().map(|(labels, member)| (labels, member.buckets.into()));
    let help = "A CPU's buckets in an adaptive pool.";
    page.gauge(("pool_cpu_buckets", help), ["pool", "cpu"], buckets)?;
    let help = "A CPU's share of an adaptive pool's recent packets.";
    let shares = GaugeVec::new(Opts::new("xdpd_pool_cpu_share", help), &["pool", "cpu"])?;
    for (labels, member) in members() {
        shares.get_metric_with_label_values(&labels)?.set(member.share);
    }
    page.0.register(Box::new(shares))?;
    counters! { page, stats.transmits, |transmits| ["interface", "egress"] [&*transmits.interface, &*transmits.egress]:
        "devmap_sent_packets", "Forwarded frames that the egress driver took." => transmits.sent;
        "devmap_dropped_packets", "Forwarded frames that it did not take." => transmits.dropped;
        "devmap_bulks", "Bulks of forwarded frames." => transmits.bulks;
    }
    Ok(())
}

fn gauges(page: &Page, status: &Status) -> Result<()> {
    let attached = status.interfaces.iter().flat_map(|interface| {
        ["native", "generic"]
            .map(|mode| ([&*interface.name, mode], u64::from(interface.mode == mode)))
    });
    let help = "Whether xdpd runs on an interface in a mode.";
    page.gauge(("interface_attached", help), ["interface", "mode"], attached)?;
    let sets = status.sets.iter().map(|set| ([&*set.name], set.entries));
    page.gauge(("set_entries", "Prefixes in a set."), ["set"], sets)?;
    let tracepoints = status.tracepoints.iter().map(|(name, &on)| ([&**name], on.into()));
    let help = "Whether a tracepoint is counted.";
    page.gauge(("tracepoint_attached", help), ["tracepoint"], tracepoints)?;
    page.gauge(("build_info", "Always 1."), ["version"], [([&*status.version], 1)])?;
    let reloaded = [([], status.last_reload_successful.into())];
    let help = "Whether the config file was accepted.";
    page.gauge(("config_last_reload_successful", help), [], reloaded)?;
    let degraded = [([], status.degraded.into())];
    page.gauge(("degraded", "Whether `xdpctl status` lists a problem."), [], degraded)?;
    let capacities = || status.capacities.iter();
    let limits = capacities().map(|capacity| ([&*capacity.resource], capacity.limit));
    page.gauge(("capacity", "The most there may be of a resource."), ["resource"], limits)?;
    let used = capacities().map(|capacity| ([&*capacity.resource], capacity.used));
    page.gauge(("capacity_used", "How much there is of a resource."), ["resource"], used)
}

fn attacks(page: &Page, guard: &GuardStatus) -> Result<()> {
    counters! { page, guard.interfaces, |interface| ["interface"] [&*interface.name]:
        "guard_attacks", "Attacks that the guard has found." => interface.attacks;
    }
    let help = "Sources that are known: IPv4 addresses and IPv6 /64s.";
    page.gauge(("known_sources", help), [], [([], guard.known_sources)])?;
    let active = guard.interfaces.iter().map(|nic| ([&*nic.name], nic.attack.is_some().into()));
    let help = "Whether an attack is going on, or has ended less than the hold ago.";
    page.gauge(("guard_attack_active", help), ["interface"], active)?;
    let networks = || {
        guard.interfaces.iter().flat_map(|nic| {
            nic.networks.iter().map(|network| ([&*nic.name, &*network.name], network))
        })
    };
    let packets = networks().map(|(labels, network)| (labels, network.packets_per_second));
    let help = "Packets that arrive for a network outside established exchanges.";
    page.gauge(("guard_packets_per_second", help), ["interface", "network"], packets)?;
    let bits = networks().map(|(labels, network)| (labels, network.bits_per_second));
    page.gauge(
        ("guard_bits_per_second", "The same traffic in bits."),
        ["interface", "network"],
        bits,
    )?;
    let destinations = guard.interfaces.iter().flat_map(|nic| &nic.destinations);
    let victims = destinations
        .filter(|own| own.attack.is_some())
        .map(|own| ([&*own.network, &*own.address], 1));
    page.gauge(
        ("guard_victim", "1 while a destination is attacked."),
        ["network", "destination"],
        victims,
    )?;
    let rules =
        guard.interfaces.iter().map(|interface| ([&*interface.name], interface.rules.into()));
    page.gauge(("guard_rules", "The guard's rules in force."), ["interface"], rules)
}

fn sources(page: &Page, status: &Status) -> Result<()> {
    counters! { page, status.feeds, |feed| ["set"] [&*feed.set]:
        "feed_failures", "Tries of a set's URLs and CrowdSec that have failed." => feed.failures;
    }
    let by_set = || status.feeds.chunk_by(|one, other| one.set == other.set);
    let failing = by_set()
        .map(|feeds| ([&*feeds[0].set], feeds.iter().any(|feed| feed.problem.is_some()).into()));
    let help = "Whether the latest try of one of a set's URLs, or of its CrowdSec, has failed.";
    page.gauge(("feed_failing", help), ["set"], failing)?;
    let seconds =
        |feed: &Feed| feed.last_success_at().parse().map_or(0, |time: Time| time.millis() / 1000);
    let oldest = by_set()
        .map(|feeds| ([&*feeds[0].set], feeds.iter().map(seconds).min().unwrap_or(0) as u64));
    let help = "Since when each of them has given a good answer; 0 if one never has.";
    page.gauge(("feed_last_success_timestamp_seconds", help), ["set"], oldest)?;
    let connected = status.fleet.iter().map(|fleet| ([], fleet.connected.into()));
    page.gauge(("fleet_connected", "Whether the host is following its fleet."), [], connected)?;
    let revision = status.fleet.iter().map(|fleet| ([], fleet.revision));
    page.gauge(("fleet_revision", "The fleet's revision that is in force here."), [], revision)
}
