//! Floods that the guard must stop.

use std::thread::sleep;

use xdpd_lab::Program;
use xdpd_lab::attack::{Aim, CAPTURES, Flood, GENERATED, TCP_PORT, UDP_PORT};
use xdpd_lab::frame::{Packet, SYN, TCP};

use super::{SEARCH_TIME, check_clients, learned, measures, stops, until_stopped};

#[needs(host_tools)]
#[test]
fn real_attacks_are_stopped_by_the_least_harmful_measure() {
    let at_services = [
        ("SYNs like a real client's", "cookies"),
        (super::REFLECTION, "signature"),
        ("Eight reflectors at the service", "signature"),
    ];
    for (name, (stand_in, measure)) in CAPTURES.into_iter().zip(at_services) {
        for target in [
            (Aim::ClosedPorts, "NTP reflection at closed ports", "unwanted"),
            (Aim::Services, stand_in, measure),
        ] {
            let (aim, stand_in, measure) = target;
            let flood = Flood::captured(name, aim).unwrap_or_else(|| Flood::named(stand_in));
            // A `Lab` moves its thread into new namespaces, so each trial needs its own thread.
            let trial = move || {
                let mut victim = learned("mode = 'enforce'");
                let since = stops(&victim, name, &flood);
                victim.clients.stop();
                check_clients(&victim, since);
                let taken = measures(&victim);
                // The DNS capture has SYNs too.
                let is_mild = |used: &String| [measure, "unwanted", "cookies"].contains(&&**used);
                assert!(
                    taken.contains(&measure.into()) && taken.iter().all(is_mild),
                    "{name} {aim:?}: {taken:?}"
                );
                assert_eq!(victim.daemon.metrics().sum("set_entries"), 0);
            };
            std::thread::spawn(trial).join().unwrap();
        }
    }
}

#[needs(host_tools)]
#[test]
fn an_attack_that_keeps_changing_is_followed_with_few_rules() {
    let mut victim = learned("mode = 'enforce'");
    let start = std::time::Instant::now();
    for (name, shape) in GENERATED {
        stops(&victim, name, &Flood::generated(shape));
        assert!(measures(&victim).len() <= 12);
    }
    victim.clients.stop();
    check_clients(&victim, start);
    assert_eq!(victim.guard()["attacks"], 1);
}

#[needs(host_tools)]
#[test]
fn pings_are_limited_so_that_a_real_one_may_pass() {
    let victim = learned("mode = 'enforce'");
    stops(&victim, "pings", &Flood::named("Pings"));
    assert_eq!(measures(&victim), ["limit"]);
}

#[needs(host_tools)]
#[test]
fn its_rules_open_nothing_that_the_policy_closes() {
    let victim = learned("mode = 'enforce'");
    for flood in ["SYNs like a real client's", "Pings"] {
        stops(&victim, flood, &Flood::named(flood));
    }
    assert_eq!(measures(&victim), ["cookies", "limit"]);
    victim.daemon.ctl("attach eth0 --default drop");
    // The limit's bucket fills again.
    sleep(SEARCH_TIME);
    let (program, peer) = (victim.daemon.program("eth0"), &victim.peer);
    let syn = Packet { proto: TCP, flags: SYN, ..peer.udp(TCP_PORT) };
    for frame in [&syn.bytes(), &Flood::named("Pings").0[0], &peer.udp(UDP_PORT).bytes()] {
        assert_ne!(program.verdict(frame), Program::PASS);
    }
}

#[needs(host_tools)]
#[test]
fn a_flood_at_a_container_is_stopped() {
    let (victim, _container) = super::restraint::router();
    let flood = Flood::generated(|packet, _| Packet {
        sport: 123,
        payload: vec![7; 440],
        ..packet.to("198.18.1.2", 5000)
    });
    victim.during(&flood, || until_stopped(&victim, "a reflection"));
    assert_eq!(measures(&victim), ["signature"]);
}
