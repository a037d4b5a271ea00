//! Forward groups: broadcasting, rewriting MACs and VLAN tags, devices that go down, and batching.

use std::fs;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Wire, eventually, run};

use crate::support::probe::{is_linux_6_1, program_id};
use crate::support::testbed::{MODES, TIMEOUT, Testbed};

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

#[also_on(arm64)]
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
            assert_eq!(far.receive(TIMEOUT), Some(without_outer_tag.bytes()), "{mode} {settings}");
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

/// Some drivers drop the carrier when their program is replaced. If a carrier change replaced the
/// program, that would loop forever.
#[test]
fn a_carrier_that_flaps_replaces_no_program() {
    let bed = Testbed::new(3, &forwarding("native", "devices = ['eth1', 'eth2']"));
    bed.ctl("attach eth2");
    let (programs, active) = (
        || ["eth0", "eth2"].map(program_id),
        || bed.json("forward list")["forwards"][0]["active_devices"].as_array().unwrap().len(),
    );
    let before = programs();
    for (state, devices) in [("down", 1), ("up", 2)].repeat(3) {
        bed.peers[2].namespace.run(&format!("ip link set wire {state}"));
        eventually("the group follows the carrier", || active() == devices);
        assert_eq!(programs(), before);
    }
}

#[test]
fn a_target_that_cannot_take_frames_is_reported_where_the_kernel_can_tell() {
    let bed = Testbed::new(2, "");
    bed.peers[1].namespace.run("ethtool -K wire gro off");
    let said = bed.reload(&forwarding("native", "devices = 'eth1'")).stderr;
    assert_eq!(said.contains("eth1 cannot take XDP frames"), !is_linux_6_1(), "{said}");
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
