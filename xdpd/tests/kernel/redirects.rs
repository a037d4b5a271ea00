//! Broadcasts, rewrites, routes and batching.

use std::fs;

use xdpd_lab::frame::{Packet, checksum};
use xdpd_lab::{Wire, eventually, run};

use crate::testbed::{MODES, PATIENCE, Testbed};

fn listeners(bed: &Testbed) -> Vec<Wire> {
    bed.peers.iter().map(|peer| peer.wire().listening()).collect()
}

fn forwarding(mode: &str, settings: &str) -> String {
    format!(
        "interfaces.eth0 = {{ mode = '{mode}', default = 'forward:out' }}\nforwards.out = {{ {settings} }}"
    )
}

#[test]
fn a_broadcast_reaches_every_device_but_the_ingress() {
    for mode in MODES {
        let bed = Testbed::new(
            3,
            &forwarding(mode, "devices = ['eth0', 'eth1', 'eth2'], balance = 'broadcast'"),
        );
        let (wires, packet) = (listeners(&bed), bed.peers[0].udp(9));
        bed.send(&packet, 5);
        bed.expect("packets_total action=redirect", 5);
        let copies: Vec<_> = wires.iter().map(Wire::drain).collect();
        assert_eq!(copies, [vec![], vec![packet.bytes(); 5], vec![packet.bytes(); 5]]);
        assert!(bed.ctl("stats").stdout.contains("inexact: eth0: broadcast"));

        bed.ctl("forward set out --devices eth0");
        bed.send(&packet, 3);
        bed.expect("dropped_packets_total reason=no_target", 3);
    }
}

#[test]
fn macs_and_tags_are_rewritten() {
    let tagged = |tags: &[u16]| Packet {
        tags: tags.iter().map(|&id| (0x8100, id)).collect(),
        ..Packet::default()
    };
    let (src_mac, dst_mac) = ([2, 0, 0, 0, 0, 0xAA], [2, 0, 0, 0, 0, 0xBB]);
    let cases = [
        ("src_mac = '02:00:00:00:00:aa'", tagged(&[]), Packet { src_mac, ..tagged(&[]) }),
        (
            "dst_mac = '02:00:00:00:00:bb', push_vlan = 7",
            tagged(&[]),
            Packet { dst_mac, ..tagged(&[7]) },
        ),
        ("push_vlan = 7", tagged(&[5]), tagged(&[7, 5])),
        ("pop_vlan = true", tagged(&[5, 6]), tagged(&[6])),
        ("pop_vlan = true", tagged(&[]), tagged(&[])),
        ("pop_vlan = true, push_vlan = 7", tagged(&[5]), tagged(&[7])),
    ];
    for mode in MODES {
        let bed = Testbed::new(2, "");
        let far = bed.peers[1].wire().listening();
        for (settings, sent, expected) in &cases {
            bed.reload(&forwarding(mode, &format!("devices = 'eth1', {settings}")));
            assert_eq!(bed.program("eth0").run(&sent.bytes(), 1).1, expected.bytes(), "{settings}");
            bed.send(sent, 1);
            let without_outer_tag = Packet {
                tags: expected.tags.iter().skip(1).copied().collect(),
                ..expected.clone()
            };
            assert_eq!(far.receive(PATIENCE), Some(without_outer_tag.bytes()), "{mode} {settings}");
        }
    }
}

#[test]
fn a_device_that_is_down_leaves_its_group_until_it_is_back() {
    let bed = Testbed::new(3, &forwarding("native", "devices = ['eth1', 'eth2']"));
    let active = || bed.json("forward list")["forwards"][0]["active_devices"].to_string();
    let send =
        || bed.wire().send((0..200).map(|sport| Packet { sport, ..Packet::default() }.bytes()));
    run("ip link set eth2 down");
    eventually("eth2 has left", || active() == r#"["eth1"]"#);
    send();
    bed.expect("devmap_sent_packets_total egress=eth1", 200);
    run("ip link set eth2 up");
    eventually("eth2 is back", || active() == r#"["eth1","eth2"]"#);
    send();
    bed.expect("devmap_sent_packets_total", 400);
    assert!(bed.metrics().sum("devmap_sent_packets_total egress=eth2") > 50);
}

#[test]
fn a_target_that_cannot_take_frames_is_reported_where_the_kernel_can_tell() {
    let bed = Testbed::new(2, "");
    bed.peers[1].namespace.run("ethtool -K wire gro off");
    let said = bed.reload(&forwarding("native", "devices = 'eth1'")).stderr;
    let can_tell = !fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.");
    assert_eq!(said.contains("eth1 cannot take XDP frames"), can_tell, "{said}");
}

fn router(mode: &str) -> Testbed {
    let both = format!("{{ mode = '{mode}', default = 'route' }}");
    let bed = Testbed::new(3, &format!("interfaces = {{ eth0 = {both}, eth1 = {both} }}"));
    for family in ["ipv4", "ipv6"] {
        fs::write(format!("/proc/sys/net/{family}/conf/all/forwarding"), "1").unwrap();
    }
    bed
}

#[test]
fn routed_packets_leave_as_a_router_sends_them() {
    for mode in MODES {
        let bed = router(mode);
        let (near, far) = (&bed.peers[0], &bed.peers[1]);
        near.enable_ipv6();
        far.enable_ipv6();
        run("ip neigh replace 2001:db8:1::2 lladdr 02:00:00:00:01:02 dev eth1 nud permanent");
        let wire = far.wire().listening();
        let v4 = Packet { hop_limit: 32, dst: far.address(2).into(), ..near.udp(9) };
        let v6 = Packet { src: near.address6(2).into(), dst: far.address6(2).into(), ..v4.clone() };
        for sent in [v4, v6] {
            let expected =
                Packet { hop_limit: 31, src_mac: far.mac(1), dst_mac: far.mac(2), ..sent.clone() }
                    .bytes();
            bed.send(&sent, 1);
            let mut arrivals = std::iter::from_fn(|| wire.receive(PATIENCE)).take(100);
            assert!(arrivals.any(|frame| frame == expected), "{mode} {sent:?}");
        }
        bed.expect("redirects_total interface=eth0 target=route", 2);
        bed.expect_balance();
    }
}

#[test]
fn the_checksum_is_right_whatever_it_was() {
    let bed = router("native");
    let (program, base) = (bed.program("eth0"), bed.peers[0].udp(9).to("198.18.1.2", 9));
    for host in (0..=u16::MAX).step_by(xdpd_lab::scaled(1, 97)) {
        let sent = base.clone().from(&format!("10.0.{}.{}", host >> 8, host & 0xFF));
        let routed = program.run(&sent.bytes(), 1).1;
        assert_eq!((routed[22], checksum(&routed[14..34])), (63, [0, 0]), "{sent:?}");
    }
}

#[test]
fn what_a_route_cannot_do_goes_to_the_kernel_unchanged() {
    let bed = router("native");
    run("ip link set eth1 mtu 1000");
    let onward = bed.peers[0].udp(9).to("198.18.1.2", 9);
    let cases = [
        ("local", bed.peers[0].udp(9)),
        ("expiring", Packet { hop_limit: 1, ..onward.clone() }),
        ("too big", Packet { payload: vec![0; 1200], ..onward.clone() }),
        ("unresolved", onward.clone().to("198.18.1.77", 9)),
        ("no route", onward.clone().to("203.0.113.1", 9)),
        ("not a configured interface", onward.clone().to("198.18.2.2", 9)),
        ("options", Packet { options: 1, ..onward.clone() }),
        ("tagged", Packet { tags: vec![(0x8100, 5)], ..onward.clone() }),
        ("for another host", Packet { dst_mac: [2, 9, 9, 9, 9, 9], ..onward.clone() }),
        ("martian", onward.clone().from("127.0.0.1")),
    ];
    let program = bed.program("eth0");
    for (name, packet) in &cases {
        let (verdict, frame, _) = program.run(&packet.bytes(), 1);
        assert_eq!((verdict, frame), (xdpd_lab::Program::PASS, packet.bytes()), "{name}");
    }
    bed.expect("redirect_fallbacks_total target=route", cases.len() as u64);
    assert_eq!(program.verdict(&onward.bytes()), xdpd_lab::Program::REDIRECT);
}

#[test]
fn batching_is_set_and_put_back_even_after_a_crash() {
    let mut bed = Testbed::new(1, "");
    let file = |name| format!("/sys/class/net/eth0/{name}");
    let values = || {
        ["gro_flush_timeout", "napi_defer_hard_irqs"]
            .map(|name| fs::read_to_string(file(name)).unwrap())
    };
    fs::write(file("gro_flush_timeout"), "7").unwrap();
    bed.ctl("attach eth0 --batching 50us");
    assert_eq!(values(), ["50000\n", "100\n"]);
    bed.try_ctl("attach eth0 --batching 50").ends(1, &["50us"]);
    bed.daemon.kill();
    bed.daemon.resume();
    bed.ctl("detach eth0");
    assert_eq!(values(), ["7\n", "0\n"]);
}
