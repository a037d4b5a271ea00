//! The configs under deploy/examples do what their comments say. Those for four CPUs are tested in
//! the guests.

use std::net::{TcpListener, UdpSocket};

use xdpd_lab::frame::{ACK, ICMP, ICMPV6, Packet, SYN, TCP};
use xdpd_lab::{Program, Wire, run};

use crate::support::fates::{cpus, fates};
use crate::support::testbed::{Testbed, transfer};

macro_rules! example {
    ($name:literal) => {
        include_str!(concat!("../../../../deploy/examples/", $name, ".toml"))
    };
}

pub fn load(bed: &Testbed, config: &str) {
    bed.lab.write("xdpd.toml", config);
    assert_eq!(bed.ctl("reload").stderr, "");
}

#[track_caller]
fn check_actions(bed: &Testbed, passed: &[Packet], dropped: &[Packet]) {
    for (packets, action) in [(passed, "pass"), (dropped, "drop")] {
        let found = fates(bed, "eth0", packets.iter().map(Packet::bytes));
        assert!(found.iter().all(|fate| fate.action == action), "{found:?}");
    }
}

fn flows() -> impl Iterator<Item = Packet> {
    (0..100).map(|sport| Packet { sport, ..Packet::default().to("192.0.2.1", 9) })
}

#[test]
fn one_cpu_and_round_robin() {
    let bed = Testbed::new(1, "");
    xdpd_lab::pin_to_cpu(0);
    load(&bed, example!("one-cpu"));
    bed.wire().send(flows().map(|packet| packet.bytes()));
    bed.expect("cpumap_processed_packets_total cpu=1", 100);
    load(&bed, example!("round-robin"));
    bed.send(&flows().next().unwrap(), 100);
    bed.expect("cpumap_processed_packets_total cpu=0", 50);
    bed.expect("cpumap_processed_packets_total cpu=1", 150);
}

#[test]
fn default_deny_lets_the_host_work() {
    let bed = Testbed::new(1, "");
    load(&bed, example!("default-deny"));
    let udp = |sport, dport| Packet { sport, dport, ..Packet::default() };
    let tcp = |dport, flags| Packet { proto: TCP, dport, flags, ..Packet::default() };
    let needed = [
        udp(67, 68),
        udp(547, 546).from("fe80::1"),
        udp(40_000, 546).from("fe80::1"),
        tcp(22, SYN),
    ];
    let unwanted = [
        udp(9, 9),
        udp(53, 5353),
        udp(123, 123),
        udp(547, 546),
        Packet { fragment: Some((185, false)), ..udp(0, 0) },
        Packet { proto: ICMP, flags: 3, ..udp(0, 0) },
        Packet { proto: ICMPV6, flags: 129, ..udp(0, 0) }.from("2001:db8::2"),
        tcp(80, SYN),
        tcp(40_000, ACK),
        tcp(40_000, SYN | ACK),
    ];
    check_actions(&bed, &needed, &unwanted);
    let peer = &bed.peers[0];
    let server = peer.namespace.inside(|| TcpListener::bind("0.0.0.0:443")).unwrap();
    run("ip neigh flush dev eth0 nud all");
    transfer(&xdpd_lab::Namespace::current(), &server, peer.address(2).into(), 100_000);
}

#[test]
fn the_game_server_limits_queries_and_spares_players() {
    let bed = Testbed::new(1, "");
    load(&bed, example!("game-server"));
    let play = Packet { payload: vec![7; 80], ..bed.peers[0].udp(27015) };
    let query =
        Packet { payload: b"\xff\xff\xff\xffTSource Engine Query\0".into(), ..play.clone() };
    let unwanted = [Packet { sport: 123, ..play.clone() }, Packet { dport: 27016, ..play.clone() }];
    check_actions(&bed, &[play.clone(), query.clone()], &unwanted);
    let server = UdpSocket::bind("0.0.0.0:27015").unwrap();
    server.send_to(b"answer", (play.src, play.sport)).unwrap();
    assert!(!bed.passes(&Packet { fragment: Some((0, true)), ..play.clone() }));
    let (program, query) = (bed.program("eth0"), query.bytes());
    assert!((0..1000).any(|_| program.verdict(&query) == Program::DROP));
    assert!(bed.passes(&play));
    bed.expect("rule_limited_packets_total rule=queries", 1);
}

#[test]
fn the_configs_in_the_docs_load_without_a_warning() {
    let bed = Testbed::new(1, "");
    for page in [
        include_str!("../../../../docs/connections.md"),
        include_str!("../../../../docs/nftables.md"),
    ] {
        load(&bed, page.split("```").find_map(|block| block.strip_prefix("toml")).unwrap());
        let web = Packet { proto: TCP, flags: SYN, dport: 443, ..Packet::default() };
        check_actions(&bed, &[web], &[Packet::default()]);
    }
}

#[test]
fn the_config_for_a_full_queue_loads_without_a_warning() {
    let (bed, page) = (Testbed::new(1, ""), include_str!("../../../../docs/steering.md"));
    load(&bed, page.split("```").find_map(|block| block.strip_prefix("toml")).unwrap());
    assert_eq!(bed.ctl("rule list").stdout.matches("priority").count(), 3);
}

#[test]
fn the_tunnel_gateway_spreads_inner_flows() {
    let bed = Testbed::new(1, "");
    load(&bed, example!("tunnel-gateway"));
    let online = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    let last = bed.json("pool list")["pools"][0]["active_cpus"].as_array().unwrap().len() - 1;
    assert_eq!(online.trim(), format!("0-{last}"));
    // The pool must not shrink to one CPU before it is asked.
    bed.ctl("pool set decapsulate --wake-rate 0");
    let found = cpus(
        &bed,
        flows().map(|inner| Packet { proto: 4, payload: inner.ip(), ..Packet::default() }.bytes()),
    );
    assert!(found.contains(&0) && found.contains(&1));
    assert!(bed.passes(&Packet::default()));
}

#[test]
fn the_bump_in_the_wire_filters_and_is_otherwise_invisible() {
    let bed = Testbed::new(2, "");
    load(&bed, example!("bump-in-the-wire"));
    let (outside, inside) = (&bed.peers[0], &bed.peers[1]);
    inside.namespace.run("ip address add 198.18.0.9/24 dev wire");
    let server = inside.namespace.inside(|| TcpListener::bind("0.0.0.0:80")).unwrap();
    transfer(&outside.namespace, &server, [198, 18, 0, 9].into(), 100_000);
    bed.send(&Packet::default().from("203.0.113.5"), 2);
    bed.send(&Packet { sport: 11211, ..Packet::default() }, 3);
    bed.expect("dropped_packets_total reason=rule", 5);
    bed.expect("packets_total action=pass", 0);
}

#[test]
fn the_router_gives_each_customer_its_settings() {
    let bed = Testbed::new(2, "");
    load(&bed, example!("router"));
    let status = bed.json("guard status");
    assert_eq!(
        ["games", "unfiltered"].map(|name| &status["networks"][name]["mode"]),
        ["enforce", "report"]
    );
    assert_eq!([0, 1].map(|number| &status["interfaces"][number]["guarded"]), [true, false]);
}

#[test]
fn the_ids_feed_sees_banned_and_malformed_frames() {
    let bed = Testbed::new(1, "");
    load(&bed, example!("ids-feed"));
    bed.ctl("block 203.0.113.5");
    let sensor = Wire::open("eth0").listening();
    let (banned, backup) =
        (Packet::default().from("203.0.113.5"), Packet::default().from("192.0.2.20"));
    bed.wire().send([
        banned.bytes(),
        banned.bytes()[..30].to_vec(),
        backup.to("192.0.2.21", 22).bytes(),
    ]);
    bed.expect("cpumap_processed_packets_total", 2);
    assert_eq!(sensor.drain().len(), 2);
}
