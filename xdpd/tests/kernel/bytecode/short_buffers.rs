//! Frames whose first buffer ends inside the headers, or is empty, as mlx5 makes them at a jumbo MTU.

use xdpd_lab::Program;
use xdpd_lab::frame::*;

use crate::support::testbed::Testbed;

#[needs(linux_6_18)]
#[test]
fn they_are_filtered_like_any_other() {
    let bed = Testbed::new(
        1,
        r#"interfaces.eth0.default = "drop"
        sets.block.entries = ["203.0.113.0/24", "2001:db8:bad::/48"]
        rules = [
            { name = "web", dport = 443, tcp_flags = "syn", hop_limit = 64, action = "pass" },
            { name = "tagged", vlan = 5, src_mac = "02:00:00:00:00:02", action = "pass" },
        ]"#,
    );
    let syn = Packet { proto: TCP, dport: 443, flags: SYN, ..Packet::default() };
    let syn6 = syn.clone().from("2001:db8::2");
    let cases = [
        (syn.clone(), Program::PASS),
        (Packet { options: 3, ..syn.clone() }, Program::PASS),
        (Packet { payload: vec![0; 3000], ..syn.clone() }, Program::PASS),
        (Packet { extensions: vec![(ROUTING, 2)], ..syn6.clone() }, Program::PASS),
        (Packet { tags: vec![(0x8100, 5)], ..Packet::default() }, Program::PASS),
        (Packet { flags: ACK, ..syn.clone() }, Program::DROP),
        (Packet { dport: 444, ..syn6.clone() }, Program::DROP),
        (syn.from("203.0.113.9"), Program::DROP),
        (syn6.from("2001:db8:bad::1"), Program::DROP),
    ];
    let (program, mut bytes) = (bed.program("eth0"), 0);
    for (packet, verdict) in cases {
        let frame = packet.bytes();
        for first in 0..frame.len().min(120) as u32 {
            assert_eq!(
                program.run_split(&frame, first),
                (verdict, frame.clone()),
                "{first}: {packet:?}"
            );
            bytes += frame.len() as u64;
        }
    }
    bed.expect("dropped_packets_total reason=malformed", 0);
    bed.expect("bytes_total", bytes);
}

/// The kernel would crash while building an skb from such a frame, in a cpumap or a veth.
#[needs(linux_6_18)]
#[test]
fn they_are_never_redirected_to_a_cpu_or_a_device() {
    let bed = Testbed::new(2, "");
    std::fs::write("/proc/sys/net/ipv4/conf/all/forwarding", "1").unwrap();
    let targets = "interfaces.eth1 = {}
        pools = { one.cpus = 0, all = { cpus = '0-1', balance = 'adaptive' } }
        forwards.out.devices = 'eth1'
        forwards.all = { devices = 'eth1', balance = 'broadcast' }
        forwards.retag = { devices = 'eth1', push_vlan = 7 }";
    let frame = bed.peers[0].udp(9).to("198.18.1.2", 9).bytes();
    let mut fallbacks = 0;
    for (action, verdict, enough) in [
        ("cpu:one", Program::PASS, 18),
        ("cpu:all", Program::PASS, 18),
        ("forward:out", Program::DROP, 18),
        ("forward:all", Program::DROP, 18),
        ("forward:retag", Program::DROP, 18),
        ("route", Program::PASS, frame.len() as u32),
    ] {
        bed.reload(&format!("interfaces.eth0.default = '{action}'\n{targets}"));
        let program = bed.program("eth0");
        for first in 0..enough {
            assert_eq!(
                program.run_split(&frame, first),
                (verdict, frame.clone()),
                "{action} {first}"
            );
        }
        assert_eq!(program.run_split(&frame, enough).0, Program::REDIRECT, "{action}");
        fallbacks += u64::from(enough);
        bed.expect("redirect_fallbacks_total", fallbacks);
    }
    bed.expect("packets_total action=aborted", 0);

    // `tx` is safe, since the frame stays with the driver that made it.
    bed.reload("interfaces.eth0.default = 'tx'");
    let swapped = [&frame[6..12], &frame[..6], &frame[12..]].concat();
    assert_eq!(bed.program("eth0").run_split(&frame, 0), (Program::TX, swapped));
}
