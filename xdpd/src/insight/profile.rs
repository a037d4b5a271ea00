//! Measures the datapath's CPU cost. The kernel's BPF statistics are on only while it measures.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Instant;

use itertools::{Itertools, izip};
use nix::unistd::{SysconfVar, sysconf};
use xdpd_policy::error::{Context, Result, bail};
use xdpd_proto::v1::{ProfileReport, ProgramCost, ThreadCost};

use crate::engine::Snapshot;

pub struct Profile {
    /// The statistics stay on while this is open.
    _statistics: Option<OwnedFd>,
    programs: Vec<(String, &'static str, OwnedFd)>,
    /// Each cpumap thread's scheduler statistics, by CPU.
    threads: BTreeMap<u32, PathBuf>,
    before: Reading,
}

struct Reading {
    time: Instant,
    /// Each program's id, runs and nanoseconds.
    programs: Vec<(u32, u64, u64)>,
    /// Each thread's packets and nanoseconds.
    threads: Vec<(u64, u64)>,
    softirq_ticks: u64,
}

impl Profile {
    pub fn start(snapshot: &Snapshot) -> Result<Self> {
        let statistics = xdpd_dataplane::enable_run_time_statistics();
        let sysctl = fs::read_to_string("/proc/sys/kernel/bpf_stats_enabled");
        if statistics.is_none() && !sysctl.is_ok_and(|value| value.trim() == "1") {
            bail!(
                Refused,
                "xdpd lacks CAP_SYS_ADMIN, which switching on the kernel's run-time statistics takes; \
                 run `sysctl kernel.bpf_stats_enabled=1` for the measurement, \
                 or install /usr/share/xdpd/drop-ins/profile.conf"
            );
        }
        let view = &snapshot.view;
        let xdp = view.attached.iter().filter_map(|(name, link)| {
            Some((name.to_string(), "xdp", link.entry.try_clone().ok()?))
        });
        let tracepoints = view.tracepoints.keys().filter_map(|name| {
            Some((name.to_string(), "tracepoint", view.ledger.tracepoint_program(name).ok()?))
        });
        let of_queues =
            view.queue_programs().map(|(name, program)| (name.into(), "tracepoint", program));
        let programs: Vec<_> = xdp.chain(tracepoints).chain(of_queues).collect();
        let threads = threads(view.ledger.cpus.id);
        let before = read(snapshot, &programs, &threads)?;
        Ok(Self { _statistics: statistics, before, programs, threads })
    }

    pub fn finish(self, snapshot: &Snapshot) -> Result<ProfileReport> {
        let (before, after) = (&self.before, read(snapshot, &self.programs, &self.threads)?);
        let seconds = (after.time - before.time).as_secs_f64();
        let cost = |count: u64, nanoseconds: u64| {
            (nanoseconds as f64 / count.max(1) as f64, nanoseconds as f64 / 1e9 / seconds)
        };
        let mut report = ProfileReport { seconds, ..ProfileReport::default() };
        for ((name, kind, _), old, new) in izip!(&self.programs, &before.programs, &after.programs)
        {
            let (id, runs) = (new.0, new.1 - old.1);
            let (ns_per_run, share) = cost(runs, new.2 - old.2);
            let link = snapshot.view.attached.get(&**name);
            if *kind == "xdp" && link.is_none_or(|link| link.program_id != id) {
                let note =
                    format!("{name} was detached meanwhile, so only part of its work is counted");
                report.notes.push(note);
            }
            let (name, kind) = (name.clone(), kind.to_string());
            report.programs.push(ProgramCost { name, kind, id, runs, ns_per_run, share });
            report.program_share += share;
        }
        for (&cpu, old, new) in izip!(self.threads.keys(), &before.threads, &after.threads) {
            let packets = new.0 - old.0;
            let (ns_per_packet, share) = cost(packets, new.1.saturating_sub(old.1));
            report.threads.push(ThreadCost { cpu, packets, ns_per_packet, share });
        }
        let mut pool_cpus = snapshot.view.placement.pools.values().flatten();
        if pool_cpus.any(|cpu| !self.threads.contains_key(cpu)) {
            report.notes.push("the cpumap threads are not visible in xdpd's /proc".into());
        }
        let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100);
        let ticks = after.softirq_ticks.saturating_sub(before.softirq_ticks);
        report.softirq_share = ticks as f64 / ticks_per_second as f64 / seconds;
        Ok(report)
    }
}

fn threads(map_id: u32) -> BTreeMap<u32, PathBuf> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let ours = processes.filter_map(|process| {
        let name = fs::read_to_string(process.join("comm")).ok()?;
        let cpu = name.trim().strip_prefix("cpumap/")?.strip_suffix(&format!("/map:{map_id}"))?;
        Some((cpu.parse().ok()?, process.join("schedstat")))
    });
    ours.collect()
}

fn read(
    snapshot: &Snapshot,
    programs: &[(String, &str, OwnedFd)],
    threads: &BTreeMap<u32, PathBuf>,
) -> Result<Reading> {
    let word = |path: &std::path::Path, index| {
        fs::read_to_string(path).ok()?.split_whitespace().nth(index)?.parse().ok()
    };
    let ledger = &snapshot.view.ledger;
    let counts = ledger.threads.get_all(0).context("cannot read the counters")?;
    let packets: BTreeMap<_, _> = ledger.possible_cpus.iter().zip(counts).collect();
    let programs = programs.iter().map(|(_, _, program)| xdpd_dataplane::run_time(program));
    let thread = |(cpu, path): (_, &PathBuf)| (packets[cpu].processed, word(path, 0).unwrap_or(0));
    Ok(Reading {
        time: Instant::now(),
        programs: programs.try_collect().context("cannot read a program's statistics")?,
        threads: threads.iter().map(thread).collect(),
        softirq_ticks: word("/proc/stat".as_ref(), 7).unwrap_or(0),
    })
}
