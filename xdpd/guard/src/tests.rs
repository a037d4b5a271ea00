//! Tests decisions that real traffic seldom calls for. The kernel tests have the usual floods.

use fastrand::Rng;
use itertools::Itertools;
use xdpd_abi::context::{Address, Packet};
use xdpd_abi::fields::{Field, NO_SHORT};
use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::Outcome;
use xdpd_abi::sampling::Sampled;
use xdpd_policy::{Guard, Name, Proto};

use crate::{Calm, Measure, Remedy, Sample, Scene, Threshold, Volume, breakdowns};

const HOST: u32 = 0xC000_0201;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

fn ipv4(address: u32) -> Address {
    Address { high: u64::from(address) << 32, low: 0 }
}

/// Makes a UDP packet from a random source and port, for a socket on port 7000.
fn datagram(random: &mut Rng, start: &[u8], length: u16) -> Sample {
    let [high, low] = (length + 28).to_be_bytes();
    let packet = Packet {
        src: ipv4(random.u32(..)),
        dst: ipv4(HOST),
        traits: Packet::IPV4,
        frame_length: u32::from(length) + 42,
        transport_length: length + 8,
        proto: Proto::UDP.0,
        sport: random.u32(1024..65_536),
        dport: 7000,
        ip_header: [[0x45, 0, high, low], [0; 4], [random.u8(40..60), 17, 0, 0], [0; 4]]
            .map(u32::from_ne_bytes),
        ..bytemuck::Zeroable::zeroed()
    };
    let payload = std::array::from_fn(|at| start.get(at).copied().unwrap_or_else(|| random.u8(..)));
    let (outcome, state) = (Outcome::Pass, State::Listening);
    Sample {
        packet,
        weight: 1.0,
        outcome,
        state,
        is_served: false,
        ends_handshake: false,
        interface: 0,
        payload,
        payload_length: 16,
    }
}

fn request(random: &mut Rng) -> Sample {
    let length = random.u16(30..60);
    datagram(random, b"GAME", length)
}

fn with(mut sample: Sample, change: impl FnOnce(&mut Sample)) -> Sample {
    change(&mut sample);
    sample
}

/// Samples one second of traffic at this rate.
fn second(rate: f64, mut make: impl FnMut(&mut Rng) -> Sample) -> Vec<Sample> {
    let mut random = Rng::with_seed(rate as u64);
    (0..1000).map(|_| Sample { weight: rate / 1000.0, ..make(&mut random) }).collect()
}

fn threshold() -> Threshold {
    Threshold(Guard::default().threshold())
}

fn learned(usual: &[Sample]) -> Calm {
    let mut calm = Calm::default();
    (0..60).for_each(|_| calm.learn(&usual.iter().collect_vec(), 1.0, threshold()));
    calm
}

fn scene<'a>(calm: &'a Calm, passed: &'a [&'a Sample]) -> Scene<'a> {
    let (threshold, ends_here) = (threshold(), &|_| true);
    Scene {
        passed,
        seconds: 1.0,
        threshold,
        floor: 1000.0,
        calm,
        ends_here,
        tracks_flows: true,
        in_force: &[],
    }
}

fn measures(calm: &Calm, flood: &[Sample], in_force: &[&Measure]) -> Vec<Measure> {
    Scene { in_force, ..scene(calm, &flood.iter().collect_vec()) }.plan().measures
}

fn only(measures: Vec<Measure>) -> Measure {
    measures.into_iter().exactly_one().unwrap()
}

#[test]
fn payload_bytes_tell_a_flood_that_no_header_does() {
    let (usual, flood) =
        (second(500.0, request), second(1e5, |random| datagram(random, b"\xff\xff\xff\xffT", 45)));
    let measure = only(measures(&learned(&usual), &flood, &[]));
    assert_eq!(measure.remedy, Remedy::Signature);
    assert!(measure.to_string().contains("0:ffffffff54"), "{measure}");
    assert!(flood.iter().all(|sample| measure.signature.accepts(sample)));
    assert!(!usual.iter().any(|sample| measure.signature.accepts(sample)));
}

#[test]
fn a_signature_that_some_calm_traffic_has_becomes_a_limit() {
    let large = |random: &mut Rng| datagram(random, b"GAME", 1200);
    let usual =
        second(500.0, |random| if random.u8(..10) == 0 { large(random) } else { request(random) });
    let measure = only(measures(&learned(&usual), &second(1e5, large), &[]));
    // Four times what is usual, at the least.
    assert!(matches!(measure.remedy, Remedy::Limit { total: 150..2000, .. }), "{measure}");
    assert_eq!(Measure::of_rule(&measure.rule(Name::of_guard(1))).remedy, measure.remedy);
}

#[test]
fn what_may_be_real_gets_no_measure() {
    let calm = learned(&second(500.0, request));
    let speed_test = |random: &mut Rng| {
        with(datagram(random, b"GAME", 1400), |sample| {
            (sample.packet.src, sample.packet.sport) = (ipv4(9), 50_000)
        })
    };
    let download = |random: &mut Rng| {
        with(datagram(random, b"", 1400), |sample| sample.state = State::Established)
    };
    for rush in [second(1e5, request), second(1e5, speed_test), second(1e5, download)] {
        assert_eq!(measures(&calm, &rush, &[]), []);
    }
}

#[test]
fn without_calm_traffic_only_a_reflection_is_certain() {
    let count = |(sport, dport, length)| {
        let ports =
            |sample: &mut Sample| (sample.packet.sport, sample.packet.dport) = (sport, dport);
        remedies(
            &Calm::default(),
            &second(1e5, |random| with(datagram(random, b"", length), ports)),
        )
        .len()
    };
    let (reflection, peers, dhcp, syslog) =
        ((123, 7000, 468), (500, 500, 468), (68, 67, 300), (514, 1514, 120));
    assert_eq!([reflection, peers, dhcp, syslog].map(count), [1, 0, 0, 0]);
    assert_eq!(remedies(&Calm::default(), &second(1e5, |random| datagram(random, b"", 468))), []);
}

#[test]
fn a_vector_that_changes_widens_its_rule() {
    let at_closed_port = |port| {
        second(1e5, |random| {
            with(request(random), |sample| {
                (sample.state, sample.packet.dport) = (State::Unknown, port)
            })
        })
    };
    let first = only(measures(&Calm::default(), &at_closed_port(1), &[]));
    let second = only(measures(&Calm::default(), &at_closed_port(2), &[&first]));
    assert_eq!(first.flags(), "--dst 192.0.2.1 --proto udp --dport 1 --state none --action drop");
    assert_eq!(second.flags(), "--dst 192.0.2.1 --proto udp --state none --action drop");
    assert_eq!(first.core, second.core);
}

#[test]
fn a_flood_below_the_threshold_does_not_pass_for_calm_at_once() {
    let (mut calm, garbage) =
        (learned(&second(500.0, request)), |random: &mut Rng| datagram(random, b"", 512));
    (0..10).for_each(|_| {
        calm.learn(&second(15_000.0, garbage).iter().collect_vec(), 1.0, threshold())
    });
    assert_eq!(only(measures(&calm, &second(1e5, garbage), &[])).remedy, Remedy::Signature);
}

#[test]
fn what_it_learns_is_bounded() {
    let mut calm = Calm::default();
    for port in 0..200 {
        let usual =
            second(500.0, |random| with(request(random), |sample| sample.packet.dport = port));
        calm.learn(&usual.iter().collect_vec(), 10.0, threshold());
    }
    assert_eq!(calm.size(), 64 * 512);
    // A quiet service of another kind still finds room.
    let syns = second(1.0, |random| segment(random, SYN, State::Listening));
    calm.learn(&syns.iter().collect_vec(), 1.0, threshold());
    assert!(calm.protocols().contains(&Proto::TCP.0));
}

#[test]
fn each_source_counts_under_its_narrowest_heavy_prefix() {
    let samples = second(1000.0, |random| {
        let hosts = [
            0,
            0,
            0,
            0,
            random.u32(..256),
            random.u32(..256),
            random.u32(..256),
            random.u32(..1 << 16),
        ];
        let src = if random.u8(..5) == 0 {
            random.u32(..)
        } else {
            0x0A01_0200 ^ hosts[random.usize(..8)]
        };
        with(request(random), |sample| sample.packet.src = ipv4(src))
    });
    let sources = breakdowns(&samples.iter().collect_vec())
        .into_iter()
        .find(|breakdown| breakdown.field == Field::Src)
        .unwrap();
    let values = sources.rows.iter().map(|row| &*row.value).collect_vec();
    assert_eq!(values, ["10.1.2.0", "10.1.2.0/24", "0.0.0.0/0", "10.1.0.0/16"]);
    assert_eq!(sources.rows.iter().map(|row| row.volume.packets()).sum::<f64>(), 1000.0);
}

#[test]
fn without_flows_the_answers_to_a_resolver_are_no_reflection() {
    let answers = second(1e5, |random| {
        with(datagram(random, b"", 400), |sample| {
            (sample.packet.sport, sample.packet.dport) = (53, random.u32(32_768..61_000))
        })
    });
    let (passed, calm) = (&answers.iter().collect_vec(), &Calm::default());
    let count = |tracks_flows| Scene { tracks_flows, ..scene(calm, passed) }.plan().measures.len();
    assert_eq!([false, true].map(count), [0, 1]);
}

/// Makes a TCP segment for port 7000, from a random source.
fn segment(random: &mut Rng, flags: u8, state: State) -> Sample {
    with(datagram(random, b"", 12), |sample| {
        (sample.state, sample.packet.proto, sample.packet.traits) =
            (state, Proto::TCP.0, Packet::IPV4 | Packet::TCP);
        sample.packet.transport_header[3] = u32::from_ne_bytes([0x50, flags, 0, 0]);
    })
}

fn remedies(calm: &Calm, flood: &[Sample]) -> Vec<Remedy> {
    measures(calm, flood, &[]).iter().map(|measure| measure.remedy).collect()
}

#[test]
fn old_connections_do_not_vouch_for_new_syns() {
    let acks = |ends_handshake| {
        second(6e4, |random| Sample { ends_handshake, ..segment(random, ACK, State::Established) })
    };
    let syns = second(1e5, |random| segment(random, SYN, State::Listening));
    let remedies = |acks| remedies(&Calm::default(), &[syns.clone(), acks].concat());
    assert_eq!([false, true].map(acks).map(remedies), [vec![Remedy::Cookies], vec![]]);
    let report = |acks: Vec<_>| {
        Remedy::Cookies.would_stop(Volume::of(&syns.iter().collect_vec()), 1.0, &acks).packets()
    };
    assert_eq!([false, true].map(acks).map(report), [1e5, 0.0]);
}

#[test]
fn a_port_that_has_connections_is_not_closed_for_want_of_a_listener() {
    let syns = second(1e5, |random| segment(random, SYN, State::Unknown));
    let acks = second(100.0, |random| segment(random, ACK, State::Established));
    assert_eq!(remedies(&Calm::default(), &syns), [Remedy::Unwanted]);
    assert_eq!(remedies(&Calm::default(), &[syns, acks].concat()), []);
}

#[test]
fn a_flood_of_random_protocols_leaves_vrrp_alone() {
    let of = |random: &mut Rng, proto| {
        with(request(random), |sample| {
            (sample.state, sample.packet.proto, sample.packet.sport, sample.packet.dport) =
                (State::Unknown, proto, NO_SHORT, NO_SHORT)
        })
    };
    let flood = second(1e5, |random| {
        let proto = random.u32(18..58);
        of(random, proto)
    });
    let rule = only(measures(&Calm::default(), &flood, &[])).signature;
    assert_eq!([111, 112].map(|proto| rule.accepts(&of(&mut Rng::new(), proto))), [true, false]);
}

#[test]
fn on_a_router_a_flood_at_random_ports_needs_a_mark() {
    let calm = learned(&second(500.0, |random| segment(random, ACK, State::Established)));
    let count = |lengths: std::ops::Range<u16>| {
        let flood = second(1e5, |random| {
            let length = random.u16(lengths.clone());
            with(datagram(random, b"", length), |sample| {
                (sample.state, sample.packet.dport) = (State::Unknown, random.u32(1..65_536))
            })
        });
        let passed = &flood.iter().collect_vec();
        Scene { ends_here: &|_| false, ..scene(&calm, passed) }.plan().measures.len()
    };
    assert_eq!([count(16..1400), count(512..513)], [0, 1]);
}

#[test]
fn the_payload_is_found_after_a_forward_has_pushed_or_popped_a_tag() {
    for (tags_before, tags_after) in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1), (4, 5)] {
        let mut record: Sampled = bytemuck::Zeroable::zeroed();
        record.packet = datagram(&mut Rng::new(), b"", 4).packet;
        record.packet.network_offset = 14 + 4 * tags_before;
        record.packet.transport_offset = u32::from(record.packet.network_offset) + 20;
        let tags = [0x81, 0, 0, 7].repeat(tags_after);
        let frame = [&[0; 12][..], &tags, &[0x08, 0], &[0; 28], b"GAME"].concat();
        record.frame[..frame.len()].copy_from_slice(&frame);
        assert_eq!(Sample::new(&record, 1.0).payload(), b"GAME", "{tags_before} {tags_after}");
    }
}
