//! Real traffic through a router that resembles a flood.

use std::thread::sleep;
use std::time::Instant;

use xdpd_lab::attack::{
    Behavior, Family, Flood, Forwarding, GAME_PORT, UDP_PORT, UdpService, Victim, customer,
    real_addresses,
};
use xdpd_lab::frame::Packet;

use super::router;
use crate::guard::checks::{assert_no_attack, assert_rush_passes};
use crate::guard::{ENFORCE, RATE, SECOND, stops};

#[needs(host_tools, idle_cpus)]
#[test]
fn a_burst_at_a_silent_service_and_a_rush_across_a_prefix_pass() {
    let victim = Victim::behind(Forwarding::Bridge, ENFORCE);
    let _syslog = victim.server.inside(|| UdpService::start(GAME_PORT, Behavior::Silent));
    sleep(3 * SECOND / 2);
    let senders = real_addresses(Family::V4, 2000);
    assert_rush_passes(&victim, Flood::from_sources(&senders, Flood::requests(GAME_PORT)).at(RATE));
    // Each of these clients uses more services than it has visits for.
    let spread = |packet, random: &mut fastrand::Rng| Packet {
        dst: customer(random.u16(..256)),
        ..Flood::requests(UDP_PORT)(packet, random)
    };
    assert_rush_passes(&victim, Flood::from_sources(&senders[..40], spread).at(RATE));
    assert_no_attack(&victim.daemon);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_silent_service_loses_nothing_to_a_flood_at_the_ports_around_it() {
    let mut victim = router("threshold = '4000/s'");
    victim.rate = 10_000;
    victim.drop_in_silence();
    let syslog = victim.server.inside(|| UdpService::start(GAME_PORT, Behavior::Silent));
    let line = |client| {
        Packet {
            src: client,
            dst: customer(7),
            dport: GAME_PORT,
            payload: b"LAB1 line".into(),
            ..Packet::default()
        }
        .bytes()
    };
    let (wire, start) = (victim.peer.wire(), Instant::now());
    while start.elapsed() < 3 * SECOND {
        wire.send(&[line(Family::V4.new_real_address())]);
        sleep(SECOND / 10);
    }
    let flood = Flood::aimed(|random| customer(random.u16(..256)), Flood::closed_ports);
    stops(&victim, "the flood", &flood);
    syslog.take_counts();
    victim.during(&flood, || {
        wire.send(real_addresses(Family::V4, 50).into_iter().map(line));
        sleep(SECOND / 5);
    });
    assert_eq!(syslog.take_counts().len(), 50);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn one_way_streams_that_begin_in_a_flood_get_through() {
    let mut victim = router("threshold = '1000/s'");
    victim.rate = 10_000;
    let receiver = victim.server.inside(|| UdpService::start(GAME_PORT, Behavior::Silent));
    let flood = Flood::aimed(|random| customer(random.u16(..256)), Flood::closed_ports);
    stops(&victim, "the flood", &flood);
    let stream = |src| {
        let payload = b"LAB1 sound".into();
        Packet { src, dst: customer(7), dport: GAME_PORT, payload, ..Packet::default() }.bytes()
    };
    let frames: Vec<_> = real_addresses(Family::V4, 5).into_iter().map(stream).collect();
    let wire = victim.peer.wire();
    let send = |rounds| {
        for _ in 0..rounds {
            wire.send(&frames);
            sleep(SECOND / 50);
        }
        receiver.take_counts().into_values().collect::<Vec<_>>()
    };
    victim.during(&flood, || {
        send(175);
        assert_eq!(send(50), [50; 5]);
    });
}
