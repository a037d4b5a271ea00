//! Measures forwarding and CPU steering on veth, against the kernel's routing, bridge and RPS.

use std::fs;
use std::time::Duration;

use aya::maps::CpuMap;
use serde_json::Value;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, run, within};

use super::dropping::SENDER_BOUND;
use crate::harness::flood::{Flood, ROUND, Service};
use crate::harness::nft;
use crate::harness::subject::attach_baseline;
use crate::results::figure::Figure;
use crate::results::report::{Cell, Report, isolated, row};

/// Returns how many packets the tracepoints may miss. With batching, a timer runs the program
/// inside whatever task it interrupts, and some hardened kernels fire no tracepoint in certain
/// tasks. Without batching, every packet has to be seen.
fn tolerance(sent: u64) -> u64 {
    let deferrals = fs::read_to_string("/sys/class/net/eth0/napi_defer_hard_irqs").unwrap();
    if deferrals.trim() == "0" { 0 } else { sent / 200 }
}

/// Checks that xdpd redirected or sent back every packet, and that its ledger accounts for each.
/// Returns the average number of packets in a bulk.
fn audit(daemon: Option<&Daemon>, sent: u64, section: &str) -> Cell {
    let Some(daemon) = daemon else { return "".into() };
    within(Duration::from_secs(5), || daemon.metrics().ledger_difference() == 0);
    let metrics = daemon.metrics();
    let unseen = metrics.ledger_difference().unsigned_abs();
    assert!(unseen <= tolerance(sent), "the ledger is off by {unseen}");
    if unseen > 0 {
        eprintln!("No tracepoint fired for {unseen} of {sent} packets.");
    }
    let handled =
        ["redirect", "tx"].map(|action| metrics.sum(&format!("packets_total action={action}")));
    assert_eq!(handled[0] + handled[1], sent, "packets redirected or bounced, and sent");
    let stats = daemon.json("stats");
    let averages = stats[section].as_array().unwrap().iter().map(|row| &row["bulk_average"]);
    let bounced = || handled[1] as f64 / metrics.sum("tx_bulks_total") as f64;
    let average = averages.filter_map(Value::as_f64).find(|&average| average > 0.0);
    Figure(vec![average.unwrap_or_else(bounced)]).into()
}

/// Labels a rate as sender-bound if under 1% was lost, since the receiver could have taken more.
fn bound(lost: &Figure) -> &'static str {
    if lost.median() < 1.0 { SENDER_BOUND } else { "" }
}

enum Path<'a> {
    Routing,
    Bridge,
    /// An action, and further settings of the interface.
    Xdpd(&'a str, &'a str),
}

/// Forwards a flood from peer 0 to peer 1, or back to peer 0 for `tx`. On every path an nftables
/// counter counts what arrives.
fn forward_by(path: &Path) -> ([Figure; 2], Cell) {
    let lab = Lab::enter();
    let (from, to) = (lab.peer(0), lab.peer(1));
    let mut packet = Packet { dst: to.address(2).into(), ..from.udp(9) };
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let mut daemon = None;
    match path {
        Path::Routing => {}
        Path::Bridge => {
            run("ip link add br0 up type bridge mcast_snooping 0");
            run("ip link set eth0 master br0");
            run("ip link set eth1 master br0");
            run("bridge fdb add 02:00:00:00:01:02 dev eth1 master static");
            // Where br_netfilter is loaded, it would slow the bridge down.
            let _ = fs::write("/proc/sys/net/bridge/bridge-nf-call-iptables", "0");
            packet.dst_mac = to.mac(2);
        }
        Path::Xdpd(action, settings) => {
            let config = format!(
                "[interfaces.eth0]\ndefault = '{action}'\n{settings}\n[interfaces.eth1]\n\
                 [forwards.out]\ndevices = ['eth1']"
            );
            daemon = Some(Daemon::start(&lab, &config));
        }
    }
    let sink = if matches!(path, Path::Xdpd("tx", _)) { &from } else { &to };
    sink.namespace.inside(|| nft::ingress("wire", nft::DROP_UDP9));
    let mut flood = Flood::spoofed(&from, &packet);
    let delivery = flood.delivery(|| sink.namespace.inside(nft::dropped));
    (delivery, audit(daemon.as_ref(), flood.sent, "transmits"))
}

pub fn forwarding(report: &mut Report) {
    let [routing, bridge] =
        [Path::Routing, Path::Bridge].map(|path| isolated(|| forward_by(&path)));
    let add = |report: &mut Report, name: &str, ([rate, lost], bulk): &([Figure; 2], Cell)| {
        let ratios = [&routing, &bridge].map(|peer| rate.over(&peer.0[0]));
        report.add(
            "forwarding",
            &["Path", "Delivered, kpps", "÷ routing", "÷ bridge", "Lost, %", "Bulk average", ""],
            row![name, *rate, ratios[0], ratios[1], *lost, *bulk, bound(lost)],
        );
    };
    add(report, "Kernel routing", &routing);
    add(report, "Linux bridge", &bridge);
    for (name, path) in [
        ("`tx`", Path::Xdpd("tx", "")),
        ("`forward:`", Path::Xdpd("forward:out", "")),
        ("`forward:`, batching 50 µs", Path::Xdpd("forward:out", "batching = '50us'")),
        ("`route`", Path::Xdpd("route", "")),
        ("`route`, batching 50 µs", Path::Xdpd("route", "batching = '50us'")),
    ] {
        report.attempt(name, |report| add(report, name, &forward_by(&path)));
    }
}

enum Steering {
    None,
    Rps,
    /// A program that only redirects, and no tracepoint programs.
    Minimal,
    /// The queue size, and the microseconds of batching.
    Pool(u32, Option<u32>),
}

/// Steers a flood from CPU 0 to CPU 1, where the packets go through the IP layer and are counted.
fn steer_by(steering: &Steering) -> ([Figure; 2], Cell, Figure) {
    let lab = Lab::enter();
    let peer = lab.peer(0);
    let mut daemon = None;
    let _minimal = matches!(steering, Steering::Minimal).then(|| {
        let mut object = attach_baseline("to_second_cpu", "eth0");
        let mut cpus = CpuMap::try_from(object.map_mut("CPUS").unwrap()).unwrap();
        cpus.set(1, 2048, None, 0).unwrap();
        object
    });
    match steering {
        Steering::None | Steering::Minimal => {}
        Steering::Rps => fs::write("/sys/class/net/eth0/queues/rx-0/rps_cpus", "2").unwrap(),
        Steering::Pool(size, batching) => {
            let batching =
                batching.map(|time| format!("batching = '{time}us'")).unwrap_or_default();
            let config = format!(
                "[interfaces.eth0]\ndefault = 'cpu:other'\n{batching}\n\
                 [pools.other]\ncpus = '1'\nqueue_size = {size}"
            );
            daemon = Some(Daemon::start(&lab, &config));
        }
    }
    nft::input(nft::DROP_UDP9);
    let mut flood = Flood::spoofed(&peer, &peer.udp(9));
    let delivery = flood.delivery(nft::dropped);
    let bulk = audit(daemon.as_ref(), flood.sent, "cpu_pairs");
    if let Some(daemon) = &daemon {
        let lost = flood.sent - nft::dropped();
        let counted = daemon.metrics().sum("cpumap_dropped_packets_total");
        assert!(
            lost.abs_diff(counted) <= tolerance(flood.sent),
            "{lost} lost, and {counted} counted"
        );
    }
    let mut service = Service::start(&peer);
    (delivery, bulk, (0..3).map(|_| service.transact(ROUND / 2).median()).collect())
}

pub fn cpumap(report: &mut Report) {
    let rps = isolated(|| steer_by(&Steering::Rps));
    let add = |report: &mut Report, name: &str, result: &([Figure; 2], Cell, Figure)| {
        let ([rate, lost], bulk, latency) = result;
        report.add(
            "cpumap",
            &[
                "Steering",
                "Delivered, kpps",
                "÷ RPS",
                "Lost, %",
                "Bulk average",
                "Round trip, µs",
                "",
            ],
            row![name, *rate, rate.over(&rps.0[0]), *lost, *bulk, *latency, bound(lost)],
        );
    };
    add(report, "None", &isolated(|| steer_by(&Steering::None)));
    add(report, "RPS", &rps);
    add(report, "A program that only redirects", &isolated(|| steer_by(&Steering::Minimal)));
    for batching in [None, Some(50), Some(200)] {
        for size in [4, 64, 2048] {
            let suffix = batching.map(|time| format!(", batching {time} µs")).unwrap_or_default();
            let name = format!("`cpu:`, queue of {size}{suffix}");
            report.attempt(&name, |report| {
                add(report, &name, &steer_by(&Steering::Pool(size, batching)));
            });
        }
    }
}
