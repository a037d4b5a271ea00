//! Steady floods that are refused, ignored or forged. The guard must stop them within a second.

use std::thread;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{
    Aim, CAPTURES, Comparison, CrowdPlan, Family, Flood, REACTION, TCP_PORT, UDP_PORT, Wave,
    real_addresses,
};
use xdpd_lab::frame::Packet;
use xdpd_lab::run;

use super::checks::{assert_at_least, assert_stopped, assert_undisturbed, measures};
use super::{RATE, REFLECTION, SECOND, enforcing, known_crowd, stay_on_one_cpu};

/// Sends waves at a new host whose UDP service has a crowd.
pub fn against_udp_crowd(waves: &[Wave]) -> Comparison {
    let victim = enforcing();
    victim.compare(&known_crowd(&victim, CrowdPlan::udp(UDP_PORT)), waves, REACTION)
}

#[needs(host_tools, idle_cpus)]
#[test]
fn junk_from_five_addresses_is_stopped() {
    let flood = Flood::from_sources(&real_addresses(Family::V4, 5), Flood::junk(20..200));
    assert_stopped(&against_udp_crowd(&[flood.at(RATE)]), &["ignored"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn long_junk_of_any_length_is_stopped_in_ipv6() {
    let flood = Flood::forged(Family::V6, Flood::junk(600..1400));
    let comparison = against_udp_crowd(&[flood.at(RATE)]);
    assert_stopped(&comparison, &["ignored", "forged"]);
    assert!(comparison.attacks.iter().any(|attack| {
        attack["destination"].as_str().is_some_and(|address| address.starts_with("2001:db8::1"))
    }));
}

#[needs(host_tools, idle_cpus)]
#[test]
fn junk_that_is_sent_twice_is_stopped() {
    let flood = Flood::generated(Flood::junk(32..33));
    let wave = flood.at(RATE).twice(Duration::from_millis(100));
    assert_stopped(&against_udp_crowd(&[wave]), &["ignored"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_reflection_that_passes_the_threshold_only_in_bits_is_stopped() {
    // 18,000 of these a second are 218 Mbit/s.
    let flood = Flood::from_sources(&real_addresses(Family::V4, 3000), |packet, _| Packet {
        sport: 389,
        payload: vec![0x30; 1472],
        ..packet
    });
    assert_stopped(&against_udp_crowd(&[flood.at(18_000)]), &["ignored", "refused"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn forged_syns_are_stopped() {
    stay_on_one_cpu();
    let victim = enforcing();
    let crowd = known_crowd(&victim, CrowdPlan::tcp(TCP_PORT));
    let flood = Flood::generated(Flood::syns(TCP_PORT..TCP_PORT + 1));
    let comparison = victim.compare(&crowd, &[flood.at(RATE)], REACTION);
    assert_stopped(&comparison, &["forged"]);
    let taken = measures(&comparison.attacks);
    assert!(taken.contains(&"cookies") || taken.contains(&"challenge"), "{taken:?}");
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_flood_at_another_address_costs_the_same_port_here_nothing() {
    stay_on_one_cpu();
    let mut victim = enforcing();
    run("ip address add 198.18.0.9/24 dev eth0");
    let crowd = CrowdPlan::tcp(TCP_PORT).only_newcomers(1000).start(&victim.peer);
    let syns = Flood::syns(TCP_PORT..TCP_PORT + 1);
    let flood = Flood::generated(|packet, random| syns(packet.to("198.18.0.9", 0), random));
    let start = Instant::now();
    let comparison = victim.compare(&crowd, &[flood.at(RATE)], REACTION);
    assert_stopped(&comparison, &["forged"]);
    assert_undisturbed(&comparison.onset);
    assert_undisturbed(&comparison.guarded.turnout);
    for attack in &comparison.attacks {
        assert!(attack["destination"].as_str().unwrap().starts_with("198.18.0.9"), "{attack}");
    }
    victim.clients.stop();
    assert_eq!(victim.clients.tally(start).failed, []);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn captured_attacks_are_stopped_and_the_hosts_own_requests_go_on() {
    stay_on_one_cpu();
    let stand_ins = ["SYNs like a real client's", REFLECTION, "Eight reflectors at the service"];
    for (name, stand_in) in CAPTURES.into_iter().zip(stand_ins) {
        for (aim, stand_in) in
            [(Aim::ClosedPorts, "NTP reflection at closed ports"), (Aim::Services, stand_in)]
        {
            let flood = Flood::captured(name, aim).unwrap_or_else(|| Flood::named(stand_in));
            // A `Lab` moves its thread into new namespaces, so each trial needs its own thread.
            let trial = move || {
                let (mut victim, start) = (enforcing(), Instant::now());
                let residue = victim.during_waves(&[flood.at(RATE)], || {
                    thread::sleep(REACTION);
                    victim.residue(SECOND / 2)
                });
                victim.clients.stop();
                let (stopped, tally) = (100.0 * (1.0 - residue), victim.clients.tally(start));
                println!("{name} at {aim:?}: {stopped:.2}% stopped, {tally:?}");
                assert_at_least("% of the flood stopped", stopped, 99.0);
                assert!(tally.harm() <= 1.0);
                assert_eq!(victim.daemon.metrics().sum("set_entries"), 0);
            };
            thread::spawn(trial).join().unwrap();
        }
    }
}
