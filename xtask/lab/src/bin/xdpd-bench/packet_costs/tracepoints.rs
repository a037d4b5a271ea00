//! Measures each of xdpd's tracepoint programs, by attaching and detaching it under traffic.

use std::fs;
use std::path::{Path, PathBuf};

use aya::Btf;
use aya::programs::BtfTracePoint;
use aya::programs::links::{FdLink, PinnedLink};
use xdpd_lab::{Program, run};

use crate::harness::flood::Flood;
use crate::harness::subject::{Host, attach_baseline, load_baselines};
use crate::harness::sys;
use crate::results::figure::Figure;
use crate::results::report::{Goal, Report};

/// A tracepoint, the action that fires it, and the metric that shows that it fired.
const CASES: [(&str, &str, Option<&str>); 6] = [
    ("xdp_cpumap_enqueue", "cpu:here", Some("cpumap_enqueued_packets_total")),
    ("xdp_cpumap_kthread", "cpu:here", Some("cpumap_schedules_total")),
    ("xdp_devmap_xmit", "forward:out", Some("devmap_sent_packets_total")),
    ("xdp_bulk_tx", "tx", Some("tx_sent_packets_total")),
    ("xdp_redirect_err", "forward:out", Some("redirect_errors_total")),
    // No traffic makes xdpd's own program abort, so another program does. xdpd looks that event up,
    // but does not count it.
    ("xdp_exception", "pass", None),
];

fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    fs::read_dir(folder).ok()?.flatten().find_map(|entry| {
        if entry.file_name() == name { Some(entry.path()) } else { find(&entry.path(), name) }
    })
}

/// Detaches the daemon's program, and returns it.
fn take_over(name: &str) -> Program {
    let pin = find(Path::new("/sys/fs/bpf/xdpd"), name).expect("xdpd has not attached it");
    let link: FdLink = PinnedLink::from_pin(pin).unwrap().unpin().unwrap();
    Program::by_id(link.info().unwrap().program_id()).unwrap()
}

fn empty_program(tracepoint: &str) -> Program {
    let mut object = load_baselines(&[]);
    let program: &mut BtfTracePoint =
        object.program_mut("ignore_event").unwrap().try_into().unwrap();
    program.load(tracepoint, &Btf::from_sys_fs().unwrap()).unwrap();
    Program(program.fd().unwrap().try_clone().unwrap())
}

/// Returns the nanoseconds per packet that xdpd's program adds, and that an empty program adds.
fn added_costs(name: &str, action: &str, metric: Option<&str>) -> [Figure; 2] {
    // The pool's CPU is the sending CPU, so that the timing includes the cpumap thread's work.
    let config = format!(
        "[interfaces.eth0]\ndefault = '{action}'\n\
         [pools.here]\ncpus = '0'\n[forwards.out]\ndevices = ['eth1']"
    );
    let host = Host::start(3, &config, &[]);
    // The driver program has nothing to call here, so it aborts and fires `xdp_exception`.
    let _aborting = attach_baseline("drive", "eth2");
    if name.starts_with("xdp_cpumap") {
        host.daemon.prioritize_pool_thread(0);
    }
    if name == "xdp_redirect_err" {
        run("ip link set eth1 down");
    }
    let peer = &host.peers[if metric.is_some() { 0 } else { 2 }];
    let (programs, mut flood) =
        ([take_over(name), empty_program(name)], Flood::spoofed(peer, &peer.udp(9)));
    let mut pair = |program| {
        let without = flood.cost(24);
        let _link = sys::attach_tracepoint(program).unwrap();
        flood.cost(24) - without
    };
    let mut costs = [Figure::default(), Figure::default()];
    for _ in 0..5 {
        let pairs = [(); 9].map(|()| programs.each_ref().map(&mut pair));
        for (which, cost) in costs.iter_mut().enumerate() {
            cost.0.push(pairs.iter().map(|pair| pair[which]).collect::<Figure>().median());
        }
    }
    if let Some(metric) = metric {
        let share = host.daemon.metrics().sum(metric) as f64 / flood.sent as f64;
        assert!((0.15..0.35).contains(&share), "{name} saw {share} of the packets, not a quarter");
    }
    costs
}

pub fn tracepoints(report: &mut Report) {
    for (name, action, metric) in CASES {
        report.attempt(name, |report| {
            let ([ours, empty], work) = (added_costs(name, action, metric), format!("`{name}`"));
            report.compare(&work, "ns", &ours, ("an empty program", &empty), Goal::AtMost(1.5));
        });
    }
}
