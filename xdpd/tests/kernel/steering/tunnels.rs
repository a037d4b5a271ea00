//! Flow hashing looks inside tunnels.

use xdpd_lab::frame::Packet;
use xdpd_lab::scaled;

use crate::support::fates::cpus;
use crate::support::testbed::Testbed;

const POOL: &str =
    "interfaces.eth0.default = 'cpu:both'\n[pools.both]\ncpus = '0-1'\nqueue_size = 16384\n";

type Wrap = fn(&Packet) -> Vec<u8>;

fn outer(proto: u8, dport: u16, header: &[u8], inner: &[u8]) -> Packet {
    Packet {
        proto,
        dport,
        payload: [header, inner].concat(),
        ..Packet::default().to("192.0.2.1", 0)
    }
}

fn by_family<T>(inner: &Packet, v4: T, v6: T) -> T {
    if inner.src.is_ipv4() { v4 } else { v6 }
}

fn vxlan(inner: &Packet, port: u16) -> Packet {
    outer(17, port, &[8, 0, 0, 0, 0, 0, 1, 0], &inner.bytes())
}

fn gre(flags: u8, options: &[u8], inner: &Packet) -> Packet {
    let [high, low] = by_family(inner, [0x08, 0x00], [0x86, 0xDD]);
    outer(47, 0, &[&[flags, 0, high, low], options].concat(), &inner.ip())
}

const LABELS: [u8; 8] = [0, 1, 0, 64, 0, 2, 1, 64];

const TUNNELS: &[(&str, Wrap)] = &[
    ("QinQ", |inner| Packet { tags: vec![(0x88A8, 5), (0x8100, 7)], ..inner.clone() }.bytes()),
    ("PPPoE", |inner| {
        inner.ethernet(
            0x8864,
            &[&[0x11, 0, 0, 1, 0, 0, 0, by_family(inner, 0x21, 0x57)][..], &inner.ip()].concat(),
        )
    }),
    ("MPLS", |inner| inner.ethernet(0x8847, &[&LABELS[..], &inner.ip()].concat())),
    ("pseudowire", |inner| {
        inner.ethernet(0x8847, &[&LABELS[..], &[0; 4], &inner.bytes()].concat())
    }),
    ("VXLAN", |inner| vxlan(inner, 4789).bytes()),
    ("VXLAN on 8472 over IPv6", |inner| vxlan(inner, 8472).from("2001:db8::9").bytes()),
    ("Geneve", |inner| {
        outer(17, 6081, &[1, 0, 0x65, 0x58, 0, 0, 1, 0, 9, 9, 9, 0], &inner.bytes()).bytes()
    }),
    ("GRE", |inner| gre(0, &[], inner).bytes()),
    ("GRE with options", |inner| gre(0xB0, &[7; 12], inner).bytes()),
    ("GRE with Ethernet", |inner| outer(47, 0, &[0, 0, 0x65, 0x58], &inner.bytes()).bytes()),
    ("ERSPAN", |inner| {
        outer(47, 0, &[&[0x10, 0, 0x88, 0xBE][..], &[1; 12]].concat(), &inner.bytes()).bytes()
    }),
    ("MPLS in GRE", |inner| {
        outer(47, 0, &[&[0, 0, 0x88, 0x47][..], &LABELS].concat(), &inner.ip()).bytes()
    }),
    ("IP in IPv4", |inner| outer(by_family(inner, 4, 41), 0, &[], &inner.ip()).bytes()),
    ("IP in IPv6", |inner| {
        outer(by_family(inner, 4, 41), 0, &[], &inner.ip()).from("2001:db8::9").bytes()
    }),
    ("GTP-U", |inner| outer(17, 2152, &[0x30, 0xFF, 0, 0, 0, 0, 0, 1], &inner.ip()).bytes()),
    ("GTP-U of 5G", |inner| {
        outer(17, 2152, &[0x34, 0xFF, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0x85, 1, 0, 9, 0], &inner.ip())
            .bytes()
    }),
    ("GRE in VXLAN", |inner| vxlan(&gre(0, &[], inner), 4789).bytes()),
];

fn flows(count: u16) -> Vec<Packet> {
    let bases = [Packet::default().from("10.1.2.3"), Packet::default().from("2001:db8::2")];
    (0..count).map(|sport| Packet { sport, ..bases[usize::from(sport % 2)].clone() }).collect()
}

fn reply(packet: &Packet) -> Packet {
    Packet {
        src: packet.dst,
        dst: packet.src,
        sport: packet.dport,
        dport: packet.sport,
        ..packet.clone()
    }
}

#[test]
fn a_flow_has_one_cpu_in_any_tunnel_and_either_direction() {
    let (bed, flows) = (Testbed::new(1, POOL), flows(64));
    let bare = cpus(&bed, flows.iter().map(Packet::bytes));
    assert!(bare.contains(&0) && bare.contains(&1));
    let wrapped = TUNNELS.iter().flat_map(|(_, wrap)| {
        flows.iter().cloned().chain(flows.iter().map(reply)).map(move |inner| wrap(&inner))
    });
    for (found, (name, _)) in cpus(&bed, wrapped).chunks(2 * flows.len()).zip(TUNNELS) {
        assert_eq!(found, [&bare[..], &bare].concat(), "{name}");
    }
}

#[test]
fn the_flows_of_one_tunnel_spread_evenly_unless_tunnels_are_off() {
    let bed = Testbed::new(1, POOL);
    let frames: Vec<_> =
        flows(scaled(10_000, 4000)).iter().map(|inner| vxlan(inner, 4789).bytes()).collect();
    bed.wire().send(&frames);
    bed.expect("cpumap_enqueued_packets_total", frames.len() as u64);
    let share =
        bed.metrics().sum("cpumap_enqueued_packets_total cpu=1") as f64 / frames.len() as f64;
    assert!((0.45..0.55).contains(&share), "{share}");

    let is_one_cpu =
        || cpus(&bed, frames[..100].to_vec()).windows(2).all(|pair| pair[0] == pair[1]);
    assert!(!is_one_cpu());
    bed.ctl("pool set both --vxlan-ports 4790");
    assert!(is_one_cpu());
    bed.ctl("pool set both --vxlan-ports 4789 --tunnels false");
    assert!(is_one_cpu());
}

#[test]
fn fragments_stay_together_inside_a_tunnel_and_out() {
    let bed = Testbed::new(1, POOL);
    let pieces = |whole: Packet| {
        let later = Packet { fragment: Some((4, false)), sport: 1, dport: 1, ..whole.clone() };
        [Packet { fragment: Some((0, true)), ..whole }, later]
    };
    let inside = flows(40).into_iter().flat_map(pieces).map(|inner| vxlan(&inner, 4789).bytes());
    let outside = flows(40)
        .into_iter()
        .flat_map(|inner| pieces(vxlan(&inner, 4789)))
        .map(|piece| piece.bytes());
    assert!(cpus(&bed, inside.chain(outside)).chunks(2).all(|pair| pair[0] == pair[1]));
}

#[test]
fn a_tunnel_cut_off_anywhere_still_gets_a_cpu() {
    let bed = Testbed::new(1, &format!("interfaces.eth0.malformed = 'cpu:both'\n{POOL}"));
    let whole = TUNNELS.iter().map(|(_, wrap)| wrap(&flows(1)[0]));
    let cut: Vec<_> = whole
        .flat_map(|frame| (14..frame.len()).map(move |length| frame[..length].to_vec()))
        .collect();
    assert_eq!(cpus(&bed, cut.clone()).len(), cut.len());
}

#[test]
fn the_secret_survives_a_reboot_and_differs_between_hosts() {
    let placement = |bed: &Testbed| cpus(bed, flows(128).iter().map(Packet::bytes));
    let mut bed = Testbed::new(1, POOL);
    let first = placement(&bed);
    bed.daemon.reboot();
    assert_eq!(placement(&bed), first);
    assert_ne!(placement(&Testbed::new(1, POOL)), first);
}
