//! Tests the packet parser with valid, unusual and malformed frames.

use xdpd_abi::outcomes::Outcome;
use xdpd_lab::frame::*;

use crate::cases::arrives;
use crate::rig::Rig;

const POLICY: &str = r#"
rules = [
    { name = "dns", dport = 53, action = "pass" },
    { name = "ping", proto = ["icmp", "icmpv6"], icmp_type = [8, 128], action = "pass" },
    { name = "tiny", length = "0-35", dport = 7, action = "drop" },
    { name = "fragments", fragment = true, action = "drop" },
]
interfaces.eth0.default = "drop"
sets.block.entries = ["203.0.113.0/24", "2001:db8:bad::/48"]
"#;

/// Each case is a name, a frame, and what must decide the verdict: a rule's name, `neighbors`, or a
/// drop reason.
fn check(cases: Vec<(&'static str, Vec<u8>, &str)>) {
    Rig::new(POLICY).check(cases.into_iter().map(|(name, frame, decider)| match decider {
        "dns" | "ping" => arrives(name, frame, Outcome::Pass).matching(decider),
        "tiny" | "fragments" => arrives(name, frame, Outcome::DropRule).matching(decider),
        "neighbors" => arrives(name, frame, Outcome::Pass),
        "block" => arrives(name, frame, Outcome::DropBlock),
        "default" => arrives(name, frame, Outcome::DropDefault),
        "malformed" => arrives(name, frame, Outcome::DropMalformed),
        _ => panic!("{decider} is unknown"),
    }));
}

fn v4(change: impl FnOnce(&mut Packet)) -> Vec<u8> {
    Packet { dport: 53, ..Packet::default() }.with(change).bytes()
}

fn v6(change: impl FnOnce(&mut Packet)) -> Vec<u8> {
    Packet { dport: 53, ..Packet::default() }.from("2001:db8::2").with(change).bytes()
}

fn patched(mut frame: Vec<u8>, position: usize, byte: u8) -> Vec<u8> {
    frame[position] = byte;
    frame
}

fn resized(mut frame: Vec<u8>, length: usize) -> Vec<u8> {
    frame.resize(length, 0);
    frame
}

#[also_on(linux_6_1, arm64)]
#[test]
fn link_layer() {
    let tagged =
        |count| v4(|packet| packet.tags = [(0x88A8, 7), (0x8100, 8)].repeat(3)[..count].into());
    let other = |kind| Packet::default().ethernet(kind, &[0; 46]);
    check(vec![
        ("untagged", tagged(0), "dns"),
        ("one tag", tagged(1), "dns"),
        ("four tags", tagged(4), "dns"),
        ("five tags", tagged(5), "malformed"),
        ("a cut-off tag", resized(tagged(1), 17), "malformed"),
        ("ARP", other(0x0806), "neighbors"),
        ("LACP", other(0x8809), "neighbors"),
        ("LLDP", other(0x88CC), "default"),
        ("LLC", other(46), "default"),
    ]);
}

#[also_on(linux_6_1, arm64)]
#[test]
fn ipv4() {
    let (plain, tcp) =
        (|| v4(|_| {}), || v4(|packet| (packet.proto, packet.payload) = (TCP, vec![])));
    let banned = || Packet::default().from("203.0.113.9").bytes();
    let sized = |size| v4(|packet| (packet.dport, packet.payload) = (7, vec![0; size]));
    check(vec![
        ("another port", v4(|packet| packet.dport = 54), "default"),
        ("the most options", v4(|packet| packet.options = 10), "dns"),
        ("version 6", patched(plain(), 14, 0x65), "malformed"),
        ("a header of 16 bytes", patched(plain(), 14, 0x44), "malformed"),
        ("a length inside the header", patched(plain(), 17, 19), "malformed"),
        ("a length beyond the frame", patched(plain(), 17, 47), "malformed"),
        ("UDP's header in the padding", patched(plain(), 17, 27), "malformed"),
        ("28 bytes, padded to a frame of 60", resized(sized(0), 60), "tiny"),
        ("36 bytes, padded likewise", resized(sized(8), 60), "default"),
        ("TCP", tcp(), "dns"),
        ("cut-off TCP", patched(tcp(), 17, 39), "malformed"),
        ("cut-off TCP options", patched(tcp(), 46, 0x60), "malformed"),
        ("SCTP", v4(|packet| packet.proto = SCTP), "dns"),
        ("cut-off SCTP", patched(v4(|packet| packet.proto = SCTP), 17, 31), "malformed"),
        ("ping", v4(|packet| (packet.proto, packet.flags) = (ICMP, 8)), "ping"),
        ("cut-off ICMP", patched(v4(|packet| packet.proto = ICMP), 17, 27), "malformed"),
        ("GRE that looks like port 53", patched(plain(), 23, 47), "default"),
        ("a first fragment", v4(|packet| packet.fragment = Some((0, true))), "dns"),
        ("a later fragment", v4(|packet| packet.fragment = Some((1, false))), "fragments"),
        (
            "a tiny first one",
            patched(v4(|packet| packet.fragment = Some((0, true))), 17, 24),
            "malformed",
        ),
        (
            "a tiny later one",
            patched(v4(|packet| packet.fragment = Some((1, false))), 17, 21),
            "fragments",
        ),
        ("don't fragment", patched(v4(|packet| packet.dport = 54), 20, 0x40), "default"),
        ("banned", banned(), "block"),
        ("banned, and cut after the source", resized(banned(), 30), "block"),
        ("banned, and cut in the source", resized(banned(), 29), "malformed"),
        ("several buffers", v4(|packet| packet.payload = vec![0; 9000]), "dns"),
    ]);
}

#[also_on(linux_6_1, arm64)]
#[test]
fn ipv6() {
    let behind = |headers: &[(u8, u16)]| v6(|packet| packet.extensions = headers.into());
    let each = [(HOP_BY_HOP, 1), (ROUTING, 3), (AUTHENTICATION, 3), (DESTINATION_OPTIONS, 2)];
    let banned = || Packet::default().from("2001:db8:bad::1").bytes();
    check(vec![
        ("plain", behind(&[]), "dns"),
        ("version 4", patched(behind(&[]), 14, 0x40), "malformed"),
        ("a length beyond the frame", patched(behind(&[]), 19, 27), "malformed"),
        ("each header", behind(&each), "dns"),
        ("eight headers", behind(&each.repeat(2)), "dns"),
        ("nine headers", behind(&[(DESTINATION_OPTIONS, 1); 9]), "malformed"),
        ("the longest header", behind(&[(ROUTING, 256)]), "dns"),
        ("a header beyond the packet", patched(behind(&each), 55, 200), "malformed"),
        ("a first fragment", v6(|packet| packet.fragment = Some((0, true))), "dns"),
        ("a later fragment", v6(|packet| packet.fragment = Some((1, true))), "fragments"),
        (
            "an atomic one",
            v6(|packet| (packet.fragment, packet.dport) = (Some((0, false)), 54)),
            "default",
        ),
        ("banned, and cut after the source", resized(banned(), 38), "block"),
        ("banned, and cut in the source", resized(banned(), 37), "malformed"),
    ]);
}

#[also_on(linux_6_1, arm64)]
#[test]
fn packets_that_are_too_long_for_their_length_field() {
    let sized =
        |size| move |packet: &mut Packet| (packet.proto, packet.payload) = (TCP, vec![0; size]);
    let big = |change: fn(&mut Packet)| {
        move |packet: &mut Packet| (sized(66_000)(packet), change(packet)).1
    };
    let unstated = |frame, at| patched(patched(frame, at, 0), at + 1, 0);
    check(vec![
        ("the longest stated one", v4(sized(65_535 - 40)), "dns"),
        ("the shortest unstated one", v4(sized(65_536 - 40)), "dns"),
        ("one that could be stated", unstated(v4(sized(65_535 - 40)), 16), "malformed"),
        ("another port", v4(big(|packet| packet.dport = 54)), "default"),
        ("its length is not zero to a rule", v4(big(|packet| packet.dport = 7)), "default"),
        ("tagged", v4(big(|packet| packet.tags = vec![(0x8100, 5)])), "dns"),
        ("a tunnel's UDP", v4(big(|packet| packet.proto = UDP)), "dns"),
        ("banned", v4(big(|packet| packet.src = [203, 0, 113, 9].into())), "block"),
        ("IPv6's longest stated one", v6(sized(65_535 - 20)), "dns"),
        ("its shortest unstated one", v6(sized(65_536 - 20)), "dns"),
        ("one that it could state", unstated(v6(sized(65_535 - 20)), 18), "malformed"),
        ("a jumbogram", v6(big(|packet| packet.extensions = vec![(HOP_BY_HOP, 1)])), "dns"),
        ("another port in IPv6", v6(big(|packet| packet.dport = 54)), "default"),
    ]);
}

#[also_on(linux_6_1, arm64)]
#[test]
fn neighbors() {
    let icmp = |src: &str, dst: &str, flags, hop_limit| {
        Packet { proto: ICMPV6, flags, hop_limit, ..Packet::default() }.from(src).to(dst, 0)
    };
    let solicitation = |hop_limit| icmp("2001:db8::2", "ff02::1:ff00:1", 135, hop_limit);
    let report =
        |src, dst| icmp(src, dst, 143, 1).with(|packet| packet.extensions = vec![(HOP_BY_HOP, 1)]);
    check(vec![
        ("a solicitation", solicitation(255).bytes(), "neighbors"),
        ("one that crossed a router", solicitation(254).bytes(), "default"),
        (
            "one in fragments",
            solicitation(255).with(|packet| packet.fragment = Some((0, true))).bytes(),
            "fragments",
        ),
        ("a router's advertisement", icmp("fe80::1", "ff02::1", 134, 255).bytes(), "neighbors"),
        ("another type", icmp("fe80::1", "ff02::1", 138, 255).bytes(), "default"),
        ("MLD", report("fe80::2", "ff02::16").bytes(), "neighbors"),
        ("MLD with no address yet", report("::", "ff02::16").bytes(), "neighbors"),
        ("MLD from afar", report("2001:db8::2", "2001:db8::1").bytes(), "default"),
        ("the same type over IPv4", icmp("192.0.2.1", "192.0.2.2", 135, 255).bytes(), "default"),
    ]);
}
