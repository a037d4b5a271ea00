//! The action `route`.

mod differential;

use std::fs;

use xdpd_lab::frame::{Packet, checksum};
use xdpd_lab::{Program, eventually, run};

use crate::diagnostics::doctor::assert_finding;
use crate::support::probe::{is_linux_6_1, problems};
use crate::support::testbed::{MODES, TIMEOUT, Testbed};

fn policy(mode: &str, action: &str) -> String {
    let both = format!("{{ mode = '{mode}', default = '{action}' }}");
    format!("interfaces.eth0 = {both}\ninterfaces.eth1 = {both}\n")
}

fn sysctl(name: &str, value: u32) {
    fs::write(format!("/proc/sys/net/{name}"), value.to_string()).unwrap();
}

fn router(mode: &str) -> Testbed {
    let mut bed = Testbed::stopped(3, &policy(mode, "route"));
    sysctl("ipv4/conf/all/forwarding", 1);
    sysctl("ipv6/conf/all/forwarding", 1);
    bed.daemon.resume();
    bed
}

/// Makes the daemon read the host's settings now, which it does at every policy change.
fn reread_host(bed: &Testbed) {
    bed.ctl("rule add nudge --dport 1 --action pass");
    bed.ctl("rule del nudge");
}

/// Whether `route` redirects packets itself. Linux 6.1 does not report whether a veth accepts XDP
/// frames, so in native mode they are passed to the kernel.
fn is_routed_in_xdp(mode: &str) -> bool {
    mode == "generic" || !is_linux_6_1()
}

#[also_on(arm64)]
#[test]
fn routed_packets_leave_as_a_router_sends_them() {
    for mode in MODES {
        let bed = router(mode);
        let (near, far) = (&bed.peers[0], &bed.peers[1]);
        near.enable_ipv6();
        far.enable_ipv6();
        reread_host(&bed);
        run("ip neigh replace 2001:db8:1::2 lladdr 02:00:00:00:01:02 dev eth1 nud permanent");
        let wire = far.wire().listening();
        let v4 = Packet { hop_limit: 32, dst: far.address(2).into(), ..near.udp(9) };
        let v6 = Packet { src: near.address6(2).into(), dst: far.address6(2).into(), ..v4.clone() };
        for sent in [v4, v6] {
            let expected =
                Packet { hop_limit: 31, src_mac: far.mac(1), dst_mac: far.mac(2), ..sent.clone() }
                    .bytes();
            bed.send(&sent, 1);
            let mut arrivals = std::iter::from_fn(|| wire.receive(TIMEOUT)).take(100);
            assert!(arrivals.any(|frame| frame == expected), "{mode} {sent:?}");
        }
        bed.expect(
            "redirects_total interface=eth0 target=route",
            2 * u64::from(is_routed_in_xdp(mode)),
        );
        bed.expect_balance();
    }
}

#[also_on(arm64)]
#[test]
fn the_checksum_is_right_whatever_it_was() {
    let bed = router("generic");
    let (program, base) = (bed.program("eth0"), bed.peers[0].udp(9).to("198.18.1.2", 9));
    let stranger = base.clone().from("10.0.0.0").bytes();
    eventually("the routes have been read", || program.verdict(&stranger) == Program::REDIRECT);
    for host in (0..=u16::MAX).step_by(xdpd_lab::scaled(1, 97)) {
        let sent = base.clone().from(&format!("10.0.{}.{}", host >> 8, host & 0xFF));
        let routed = program.run(&sent.bytes(), 1).1;
        assert_eq!((routed[22], checksum(&routed[14..34])), (63, [0, 0]), "{sent:?}");
    }
}

#[test]
fn what_a_route_cannot_do_goes_to_the_kernel_unchanged() {
    let bed = router("generic");
    run("ip link set eth1 mtu 1000");
    let onward = bed.peers[0].udp(9).to("198.18.1.2", 9);
    let cases = [
        ("local", bed.peers[0].udp(9)),
        ("expiring", Packet { hop_limit: 1, ..onward.clone() }),
        ("too big", Packet { payload: vec![0; 1200], ..onward.clone() }),
        ("unresolved", onward.clone().to("198.18.1.77", 9)),
        ("our own source", onward.clone().from("198.18.1.1")),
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
        assert_eq!((verdict, frame), (Program::PASS, packet.bytes()), "{name}");
    }
    bed.expect("redirect_fallbacks_total target=route", cases.len() as u64);
    assert_eq!(program.verdict(&onward.bytes()), Program::REDIRECT);
}

#[test]
fn what_goes_to_a_bridge_or_to_a_device_that_takes_no_frames_arrives() {
    let bed = router("native");
    run("ip link add name br0 address 02:00:00:00:02:01 up type bridge");
    run("ip address flush dev eth2");
    run("ip link set eth2 master br0");
    run("ip address add 198.18.2.1/24 dev br0");
    eventually("the bridge is up", || run("ip link show br0").contains("state UP"));
    run("ip neigh replace 198.18.2.2 lladdr 02:00:00:00:02:02 dev br0 nud permanent");
    bed.peers[1].namespace.run("ethtool -K wire gro off");
    bed.ctl("attach br0");
    for far in &bed.peers[1..] {
        let (wire, sent) =
            (far.wire().listening(), Packet { dst: far.address(2).into(), ..bed.peers[0].udp(9) });
        bed.send(&sent, 100);
        let routed =
            Packet { hop_limit: 63, src_mac: far.mac(1), dst_mac: far.mac(2), ..sent }.bytes();
        assert_eq!(wire.drain().iter().filter(|frame| **frame == routed).count(), 100);
    }
    bed.expect("redirect_fallbacks_total interface=eth0 target=route", 200);
    assert_eq!(problems(&bed), "");
    assert_finding(&bed, "route", "warning");
    let fate = bed.ctl("explain --interface eth0 --src 198.18.0.2 --dst 198.18.2.2 --dst-mac 02:00:00:00:00:01").stdout;
    assert!(fate.contains("fallback") || fate.contains("missing"), "{fate}");
}

#[also_on(arm64)]
#[test]
fn nothing_leaves_in_clear_from_the_moment_that_there_is_an_ipsec_policy() {
    let mut bed = router("generic");
    let (near, far) = (&bed.peers[0], &bed.peers[1]);
    near.enable_ipv6();
    far.enable_ipv6();
    run("ip neigh replace 2001:db8:1::2 lladdr 02:00:00:00:01:02 dev eth1 nud permanent");
    reread_host(&bed);
    let secret = Packet { payload: b"the plans for next year".into(), ..near.udp(9) };
    let v4 = secret.clone().to("198.18.1.2", 9);
    let v6 = secret.clone().from("2001:db8::2").to("2001:db8:1::2", 9);
    let (wire, out) = (bed.wire(), far.wire().listening());
    let in_clear = || {
        wire.send([v4.bytes(), v6.bytes()]);
        out.drain().iter().filter(|frame| frame.ends_with(&secret.payload)).count()
    };
    assert_eq!(in_clear(), 2);
    bed.expect("redirects_total interface=eth0 target=route", 2);

    // The program notices an IPsec policy even while the daemon is down.
    bed.daemon.kill();
    let tunnel = |dir, to, from, gateway| {
        run(&format!(
            "ip xfrm policy add dst {to} dir {dir} tmpl src {from} dst {gateway} proto esp mode tunnel"
        ))
    };
    for direction in ["out", "fwd"] {
        tunnel(direction, "198.18.1.0/24", "198.18.1.1", "198.18.1.2");
        tunnel(direction, "2001:db8:1::/64", "2001:db8:1::1", "2001:db8:1::2");
        assert_eq!(in_clear(), 0, "{direction}");
        run("ip xfrm policy flush");
        run(&format!("ip xfrm policy setdefault {direction} block"));
        assert_eq!(in_clear(), 0, "{direction} is blocked by default");
        run(&format!("ip xfrm policy setdefault {direction} accept"));
    }
    assert_eq!(in_clear(), 2);
    bed.daemon.resume();
    bed.expect("redirects_total interface=eth0 target=route", 4);
    assert_finding(&bed, "route", "ok");
    tunnel("out", "198.18.1.0/24", "198.18.1.1", "198.18.1.2");
    assert_finding(&bed, "route", "warning");
}

#[test]
fn a_change_of_rp_filter_is_followed() {
    let bed = router("generic");
    let (program, sent) =
        (bed.program("eth0"), bed.peers[0].udp(9).from("198.18.2.9").to("198.18.1.2", 9));
    for (setting, value, verdict) in
        [("eth0", 1, Program::PASS), ("all", 2, Program::REDIRECT), ("all", 0, Program::PASS)]
    {
        sysctl(&format!("ipv4/conf/{setting}/rp_filter"), value);
        eventually("the verdict follows", || program.verdict(&sent.bytes()) == verdict);
    }
    sysctl("ipv4/conf/eth0/rp_filter", 2);
    eventually("loose lets it through", || program.verdict(&sent.bytes()) == Program::REDIRECT);
    run("ip address flush dev eth0");
    eventually("without an address it is strict", || {
        program.verdict(&sent.bytes()) == Program::PASS
    });
}

#[test]
fn local_routes_and_the_mtu_of_routes_are_followed() {
    let bed = router("generic");
    let large = Packet {
        payload: vec![0; 1200],
        ..bed.peers[0].udp(9).from("10.1.2.3").to("198.18.1.2", 9)
    }
    .bytes();
    let program = bed.program("eth0");
    for (change, verdict) in [
        ("add 172.16.0.0/12 dev eth2 mtu 1000", Program::REDIRECT),
        ("add 198.18.1.2 dev eth1 mtu 1227", Program::PASS),
        ("del 198.18.1.2", Program::REDIRECT),
        ("add local 10.0.0.0/15 dev lo", Program::PASS),
        ("del local 10.0.0.0/15", Program::REDIRECT),
    ] {
        run(&format!("ip route {change}"));
        eventually(change, || program.verdict(&large) == verdict);
    }
}

#[test]
fn a_stale_next_hop_is_checked_and_an_unused_one_is_left_alone() {
    let bed = router("generic");
    sysctl("ipv4/neigh/eth1/delay_first_probe_time", 0);
    sysctl("ipv4/neigh/eth1/retrans_time_ms", 50);
    for host in [2, 3] {
        run(&format!(
            "ip neigh replace 198.18.1.{host} lladdr 02:00:00:00:77:0{host} dev eth1 nud stale"
        ));
    }
    let sent = bed.peers[0].udp(9).to("198.18.1.2", 9);
    eventually("the kernel has found the real MAC address", || {
        bed.send(&sent, 1);
        run("ip neigh show 198.18.1.2").contains("02:00:00:00:01:02")
    });
    assert!(run("ip neigh show 198.18.1.3").contains("STALE"));
}
