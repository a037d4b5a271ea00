//! Floods that pulse, change their shape, or creep up.

use std::thread::sleep;
use std::time::Duration;

use xdpd_lab::attack::{CrowdPlan, Flood, REACTION, UDP_PORT};
use xdpd_lab::frame::Packet;

use super::checks::{assert_at_least, assert_served, assert_stopped};
use super::floods::against_udp_crowd;
use super::{RATE, SECOND, enforcing, known_crowd, stay_on_one_cpu};

/// Sixteen floods of junk, each of one length. No length comes twice within a test.
fn junk_of_each_length() -> Vec<Flood> {
    (0..16)
        .map(|step| 40 + 23 * step)
        .map(|bytes| Flood::generated(Flood::junk(bytes..bytes + 1)))
        .collect()
}

#[needs(host_tools, idle_cpus)]
#[test]
fn pulses_with_a_new_length_each_are_stopped() {
    let (floods, [pulse, pause]) = (junk_of_each_length(), [300, 200].map(Duration::from_millis));
    let waves: Vec<_> = floods
        .iter()
        .flat_map(|flood| [flood.at(30_000).lasting(pulse), flood.at(0).lasting(pause)])
        .collect();
    assert_stopped(&against_udp_crowd(&waves), &["ignored", "forged"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_new_length_four_times_a_second_is_stopped() {
    let floods = junk_of_each_length();
    let waves: Vec<_> = floods.iter().map(|flood| flood.at(RATE).lasting(SECOND / 4)).collect();
    assert_stopped(&against_udp_crowd(&waves), &["ignored", "forged"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn eighteen_vectors_at_once_are_stopped() {
    let flood = Flood::generated(|packet, random| {
        let vector = random.u8(1..=18);
        let payload = vec![vector; 20 * usize::from(vector)];
        Packet { sport: 100 * u16::from(vector), payload, ..packet }
    });
    assert_stopped(&against_udp_crowd(&[flood.at(RATE)]), &["ignored", "forged", "refused"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn an_attack_that_changes_its_protocol_is_followed() {
    stay_on_one_cpu();
    let names = ["ACKs at the service", "Later fragments", "IPv6: SYNs", "Five of these at once"];
    let (victim, floods) = (enforcing(), names.map(Flood::named));
    let crowd = known_crowd(&victim, CrowdPlan::udp(UDP_PORT));
    let phases = floods.map(|flood| {
        victim.during_waves(&[flood.at(RATE)], || {
            sleep(REACTION);
            victim.measure(&crowd, SECOND / 2)
        })
    });
    names.iter().zip(&phases).for_each(|(name, phase)| println!("{name}:\n{phase}"));
    for (name, phase) in names.iter().zip(&phases) {
        assert_at_least(&format!("% stopped of {name:?}"), phase.stopped, 99.0);
        assert_served(&phase.turnout);
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn junk_that_starts_low_and_creeps_up_is_stopped() {
    let (victim, flood) = (enforcing(), Flood::generated(Flood::junk(100..101)));
    let crowd = CrowdPlan::udp(UDP_PORT).start(&victim.peer);
    // This is 7.5% of the threshold.
    victim.during_waves(&[flood.at(1500)], || crowd.wait_until_known());
    let ramp: Vec<_> = (2..20).map(|step| flood.at(1000 * step).lasting(SECOND / 10)).collect();
    victim.during_waves(&ramp, || sleep(SECOND / 10 * ramp.len() as u32));
    assert_stopped(&victim.compare(&crowd, &[flood.at(RATE)], REACTION), &["ignored", "forged"]);
}
