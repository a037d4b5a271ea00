//! Checks the memory of sources through the real bytecode: `known`, `challenge` and shedding.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use xdpd_abi::outcomes::Outcome::{
    self, DropChallenge, DropLimit, DropRule, Pass, SynProof, Truncated,
};
use xdpd_lab::Wire;
use xdpd_lab::frame::{ACK, Packet, RST, SYN, TCP, checksum};

use crate::rig::Rig;

const STRANGERS_DROP: &str = "interfaces.eth0 = {}
    rules = [{ name = 'strangers', dport = 7, known = false, action = 'drop' }]";
const CHALLENGE: &str = "interfaces.eth0 = {}\nrules = [{ name = 'prove', action = 'challenge' }]";
/// Long enough for a packet to count as a second try.
const RETRY: Duration = Duration::from_millis(70);
const CLIENTS: [&str; 2] = ["192.0.2.7", "2001:db8:7::7"];

impl Rig {
    fn outcome(&self, packet: &Packet) -> Outcome {
        let before = self.outcomes();
        self.program().verdict(&packet.bytes());
        let after = self.outcomes();
        let has_risen = |outcome: &Outcome| after[outcome.counter()] != before[outcome.counter()];
        Outcome::ALL.into_iter().find(has_risen).unwrap()
    }

    /// The frame that XDP sends back.
    fn reply(&self, packet: &Packet) -> Vec<u8> {
        self.program().run(&packet.bytes(), 1).1
    }

    /// Sends a packet out to the sender of `inbound`, at a MAC address that nobody has.
    fn answer(&self, inbound: &Packet) {
        let outbound = Packet { dst_mac: [2, 9, 9, 9, 9, 9], ..inbound.reversed() };
        Wire::open("eth0").send([&outbound.bytes()]);
    }

    fn is_known(&self, client: &str) -> bool {
        self.outcome(&datagram(client, 7)) == Pass
    }

    fn shake_hands(&self, client: &str, acknowledgment: u32) {
        let syn_ack = Packet { sequence: 70, ..segment(client, SYN | ACK).reversed() };
        Wire::open("eth0").send([&Packet { dst_mac: [2, 9, 9, 9, 9, 9], ..syn_ack }.bytes()]);
        self.outcome(&Packet { acknowledgment, ..segment(client, ACK) });
    }
}

fn datagram(client: &str, dport: u16) -> Packet {
    Packet { dport, ..Packet::default().from(client) }
}

fn segment(client: &str, flags: u8) -> Packet {
    Packet { proto: TCP, flags, sequence: 1 << 20, payload: Vec::new(), ..datagram(client, 80) }
}

fn query(client: &str, name: &[&str], extra: &[u8]) -> Packet {
    let mut payload = vec![0xAB, 0xCD, 1, 0x20, 0, 1, 0, 0, 0, 0, 0, u8::from(!extra.is_empty())];
    for label in name {
        payload.push(label.len() as u8);
        payload.extend(label.bytes());
    }
    Packet { payload: [&payload[..], &[0, 0, 1, 0, 1], extra].concat(), ..datagram(client, 53) }
}

/// Splits a reply into its pseudo header's addresses and its transport part.
fn transport(frame: &[u8]) -> (&[u8], &[u8]) {
    let length = |at: usize| usize::from(u16::from_be_bytes([frame[at], frame[at + 1]]));
    match frame[14] >> 4 {
        4 => (&frame[26..34], &frame[34..14 + length(16)]),
        _ => (&frame[22..54], &frame[54..54 + length(18)]),
    }
}

fn has_right_checksum(frame: &[u8], proto: u8) -> bool {
    let (addresses, part) = transport(frame);
    let length = (part.len() as u16).to_be_bytes();
    checksum(&[addresses, &[0, proto], &length, part].concat()) == [0, 0]
}

#[also_on(linux_6_1, arm64)]
#[test]
fn only_the_right_acknowledgment_proves_a_source() {
    let rig = Rig::new(STRANGERS_DROP);
    for client in CLIENTS {
        assert_eq!(rig.outcome(&datagram(client, 7)), DropRule);
        rig.shake_hands(client, 72);
        assert!(!rig.is_known(client));
        rig.outcome(&Packet { acknowledgment: 71, ..segment("192.0.2.99", ACK) });
        assert!(!rig.is_known("192.0.2.99"));
        rig.shake_hands(client, 71);
        assert!(rig.is_known(client));
    }
    assert!(rig.is_known("2001:db8:7::8") && !rig.is_known("2001:db8:7:1::7"));
    let sources = rig.dataplane.view().sources.unwrap();
    assert_eq!(sources.census().total, 2);
    (0..2).for_each(|copy| sources.sweep(copy));
    assert!(rig.is_known(CLIENTS[0]));
    assert!(sources.forget(datagram(CLIENTS[0], 7).src.into()));
    assert!(!rig.is_known(CLIENTS[0]) && rig.is_known(CLIENTS[1]));
}

#[test]
fn an_answer_proves_a_source_and_a_request_does_not() {
    let rig = Rig::new(STRANGERS_DROP);
    let (server, client) = (datagram("192.0.2.53", 5000), datagram("192.0.2.7", 5001));
    rig.answer(&server);
    assert!(!rig.is_known("192.0.2.53"));
    rig.outcome(&server);
    rig.outcome(&client);
    rig.answer(&client);
    assert!(rig.is_known("192.0.2.53") && !rig.is_known("192.0.2.7"));
}

#[test]
fn a_client_is_seen_only_at_a_service_that_it_has_used_for_a_while() {
    let rig = Rig::new(
        "interfaces.eth0 = {}
        rules = [{ name = 'strangers', length = 200, known = false, action = 'drop' }]",
    );
    let _silent = UdpSocket::bind("198.18.0.1:514").unwrap();
    let is_known = |client, dport| {
        rig.outcome(&Packet { payload: vec![0; 172], ..datagram(client, dport) }) == Pass
    };
    let (player, junk) = (datagram("192.0.2.7", 7000), datagram("192.0.2.8", 7000));
    for round in 0..10 {
        assert!(round > 5 || !is_known("192.0.2.7", 7000));
        for packet in [&player, &junk, &datagram("192.0.2.9", 514), &datagram("192.0.2.9", 515)] {
            rig.outcome(packet);
        }
        rig.answer(&player);
        sleep(Duration::from_millis(if round < 5 { 20 } else { 600 }));
    }
    assert!(is_known("192.0.2.7", 7000) && !is_known("192.0.2.7", 7001));
    assert!(!is_known("192.0.2.8", 7000));
    assert!(is_known("192.0.2.9", 514) && !is_known("192.0.2.9", 515));
}

#[also_on(linux_6_1, arm64)]
#[test]
fn a_second_try_passes_until_it_turns_out_to_be_junk() {
    let rig = Rig::new(CHALLENGE);
    for client in CLIENTS {
        let (request, one_way) = (datagram(client, 7000), datagram(client, 7001));
        let junk = request.clone().from(if client.contains(':') {
            "2001:db8:77::1"
        } else {
            "198.19.7.7"
        });
        assert_eq!(
            [&request, &junk, &one_way].map(|packet| rig.outcome(packet)),
            [DropChallenge; 3]
        );
        sleep(RETRY);
        assert_eq!(rig.outcome(&Packet { sport: 5, ..request.clone() }), Pass);
        rig.answer(&Packet { sport: 5, ..request.clone() });
        assert_eq!([(); 5].map(|()| rig.outcome(&request)), [Pass; 5]);
        assert_eq!([(); 4].map(|()| rig.outcome(&junk)), [Pass, Pass, Pass, DropChallenge]);
        assert_eq!([(); 5].map(|()| rig.outcome(&one_way)), [Pass; 5]);
    }
}

#[also_on(linux_6_1, arm64)]
#[test]
fn a_syn_passes_after_the_reset_that_its_proof_draws() {
    let rig = Rig::new(CHALLENGE);
    assert_eq!(rig.outcome(&segment(CLIENTS[0], SYN)), DropChallenge, "the port is closed");
    let _listener = TcpListener::bind("[::]:80").unwrap();
    for client in CLIENTS {
        let syn = Packet { sport: 5, ..segment(client, SYN) };
        assert_eq!(rig.outcome(&syn), SynProof);
        let reply = rig.reply(&syn);
        let header = transport(&reply).1;
        assert!(has_right_checksum(&reply, TCP) && header.len() == 20 && header[13] == SYN | ACK);
        let proof = u32::from_be_bytes(header[8..12].try_into().unwrap());
        assert!(syn.sequence - proof <= 0x7FFF);

        rig.outcome(&Packet { flags: RST, sequence: proof + 1, ..syn.clone() });
        assert_eq!(rig.outcome(&syn), SynProof);
        rig.outcome(&Packet { flags: RST, sequence: proof, ..syn.clone() });
        assert_eq!(rig.outcome(&Packet { sport: 6, ..syn.clone() }), SynProof);
        assert_eq!(rig.outcome(&syn), Pass);
    }
    let behind_firewall = segment("192.0.2.8", SYN);
    assert_eq!(rig.outcome(&behind_firewall), SynProof);
    sleep(Duration::from_secs(1));
    assert_eq!(rig.outcome(&behind_firewall), Pass);
}

#[also_on(linux_6_1, arm64)]
#[test]
fn a_query_gets_a_truncated_answer_where_tcp_is_open() {
    const EDNS: [u8; 11] = [0, 0, 41, 16, 0, 0, 0, 0, 0, 0, 0];
    let rig = Rig::new(CHALLENGE);
    assert_eq!(rig.outcome(&query("192.0.2.1", &["example"], &[])), DropChallenge);
    let _listener = TcpListener::bind("[::]:53").unwrap();
    let label = "x".repeat(62);
    let names: [&[&str]; 4] =
        [&[], &["a", "example"], &["0"; 34], &[&label, &label, &label, &label[1..]]];
    for (number, (name, extra)) in
        names.iter().flat_map(|name| [(name, &[][..]), (name, &EDNS)]).enumerate()
    {
        for client in [format!("192.0.2.{}", 10 + number), format!("2001:db8:{}::1", 10 + number)] {
            let asked = query(&client, name, extra);
            let reply = rig.reply(&asked);
            let answer = &transport(&reply).1[8..];
            assert!(has_right_checksum(&reply, 17) && reply.len() <= asked.bytes().len().max(60));
            assert_eq!(answer[..12], [0xAB, 0xCD, 0x83, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
            assert_eq!(answer[12..], asked.payload[12..asked.payload.len() - extra.len()]);
        }
    }
    let edits: [fn(&mut Vec<u8>); 5] = [
        |response| response[2] |= 0x80,
        |update| update[2] |= 5 << 3,
        |cut_short| cut_short.truncate(19),
        |compressed| compressed[12] = 0xC0,
        |signed| signed[11] = 1,
    ];
    for (number, edit) in edits.into_iter().enumerate() {
        let mut other = query(&format!("192.0.2.{}", 100 + number), &["example"], &[]);
        edit(&mut other.payload);
        assert_eq!(rig.outcome(&other), DropChallenge, "{number}");
    }
}

#[also_on(linux_6_1)]
#[test]
fn only_queries_over_a_limit_are_truncated_and_only_so_many() {
    let rig = Rig::new(
        "interfaces.eth0 = {}
        rules = [{ name = 'dns', limit = { rate = '1/h', over = 'challenge' }, action = 'pass' }]",
    );
    let asked = query("192.0.2.7", &["example"], &[]);
    let outcomes = [&asked, &asked, &datagram("192.0.2.7", 54)].map(|packet| rig.outcome(packet));
    assert_eq!(outcomes, [Pass, Truncated, DropLimit]);
    let (program, frame, start) = (rig.program(), asked.bytes(), std::time::Instant::now());
    for _ in 0..20_000 {
        program.verdict(&frame);
    }
    let sent = rig.outcomes()[Truncated.counter()].packets;
    assert!((1000..1100 + start.elapsed().as_millis() as u64).contains(&sent), "{sent}");
    assert_eq!(rig.outcome(&query("198.51.100.7", &["example"], &[])), Truncated);
}

#[also_on(linux_6_1)]
#[test]
fn a_limit_that_sheds_keeps_room_for_proved_sources() {
    let rig = Rig::new("interfaces.eth0 = {}
        rules = [{ name = 'room', dport = 7, limit = { rate = '200/s', over = 'shed' }, action = 'pass' }]");
    rig.shake_hands(CLIENTS[0], 71);
    let forged = |number: u32| Packet {
        src: Ipv4Addr::from(11 << 24 | number).into(),
        ..datagram("0.0.0.0", 7)
    };
    let mut admitted = 0;
    for round in 0..5 {
        admitted +=
            (0..20).filter(|number| rig.outcome(&forged(20 * round + number)) == Pass).count();
        assert_eq!(rig.outcome(&datagram(CLIENTS[0], 7)), Pass);
    }
    assert!((1..50).contains(&admitted), "{admitted}");
}

#[test]
fn a_trickle_is_one_packet_in_256() {
    let rig = Rig::new(
        "interfaces.eth0 = {}
        rules = [{ name = 'most', known = false, trickle = true, action = 'drop' }]",
    );
    let (program, frame) = (rig.program(), datagram(CLIENTS[0], 7).bytes());
    for _ in 0..10_240 {
        program.verdict(&frame);
    }
    let passed = rig.outcomes()[Pass.counter()].packets;
    assert!((15..70).contains(&passed), "{passed}");
}

#[test]
fn a_trickle_does_not_begin_with_the_first_packet() {
    let rig = Rig::new(
        "interfaces.eth0 = {}
        rules = [{ name = 'most', known = false, trickle = true, action = 'drop' }]",
    );
    assert_eq!(rig.outcome(&datagram(CLIENTS[0], 7)), DropRule);
}
