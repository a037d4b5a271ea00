//! Valid requests at five times the rate that a service can answer.

use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{
    Behavior, Comparison, Crowd, CrowdPlan, Family, Flood, GAME_PORT, OVERLOAD_REACTION,
    UdpService, Victim, real_addresses,
};

use super::checks::{assert_at_least, assert_evidence, print_and_check_control};
use super::containers::docker_host;
use super::{SECOND, enforcing, known_crowd};

const CAPACITY: u32 = 5000;
const RATE: u64 = 25_000;

fn slow_service(victim: &Victim) -> (UdpService, Crowd) {
    let service = UdpService::start(GAME_PORT, Behavior::AnswersAtMost(CAPACITY));
    (service, known_crowd(victim, CrowdPlan::udp(GAME_PORT)))
}

/// Checks that the service drowns without the guard, and serves its known clients with it.
#[track_caller]
fn assert_regulars_are_saved(comparison: &Comparison) {
    print_and_check_control(comparison);
    let (guarded, unguarded) = (comparison.guarded.turnout, comparison.unguarded.turnout);
    assert!(unguarded.regulars.first_try() < 50.0, "the flood does not overload the service");
    assert_at_least("% of regulars served at once", guarded.regulars.first_try(), 99.0);
    assert!(guarded.newcomers.three_tries() > 0.0, "newcomers are shut out");
    assert_evidence(&comparison.attacks, &["overload"]);
}

#[track_caller]
fn assert_everyone_is_saved(comparison: &Comparison) {
    assert_regulars_are_saved(comparison);
    let newcomers = comparison.guarded.turnout.newcomers;
    assert_at_least("% of newcomers served", newcomers.three_tries(), 98.0);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn clients_are_served_under_forged_copies_of_their_requests() {
    let (victim, _container) = docker_host();
    let (_service, crowd) = slow_service(&victim);
    let flood = Flood::generated(Flood::requests(GAME_PORT));
    assert_everyone_is_saved(&victim.compare(&crowd, &[flood.at(RATE)], OVERLOAD_REACTION));
}

#[needs(host_tools, idle_cpus)]
#[test]
fn forged_copies_that_are_sent_twice_are_bounded() {
    let victim = enforcing();
    let (_service, crowd) = slow_service(&victim);
    let flood = Flood::generated(Flood::requests(GAME_PORT));
    let wave = flood.at(RATE).twice(Duration::from_millis(300));
    let comparison = victim.compare(&crowd, &[wave], OVERLOAD_REACTION);
    assert_regulars_are_saved(&comparison);
    let passed = comparison.guarded.rate * (1.0 - comparison.guarded.stopped / 100.0);
    assert!(passed <= CAPACITY.into(), "{passed:.0} packets a second pass");
}

#[needs(host_tools, idle_cpus)]
#[test]
fn known_clients_are_served_under_a_botnet_and_no_bot_takes_more_than_its_share() {
    let victim = enforcing();
    let (service, crowd) = slow_service(&victim);
    // Five of the 500 bots send half of the flood.
    let bots = real_addresses(Family::V4, 500);
    let flood = Flood::from_sources(
        &[bots.clone(), bots[..5].repeat(100)].concat(),
        Flood::requests(GAME_PORT),
    );
    let greediest_share = || {
        service.take_counts();
        let start = Instant::now();
        sleep(SECOND / 2);
        let counts = service.take_counts();
        let count = |bot: &IpAddr| counts.get(bot).copied().unwrap_or(0);
        let rate = bots.iter().map(count).max().unwrap() as f64 / start.elapsed().as_secs_f64();
        100.0 * rate / f64::from(CAPACITY)
    };
    let (guarded, comparison, unguarded) = victim.during_waves(&[flood.at(RATE)], || {
        sleep(OVERLOAD_REACTION);
        (greediest_share(), victim.compare_from_now(&crowd, Duration::ZERO), greediest_share())
    });
    println!("One bot took {guarded:.1}% of the capacity, and {unguarded:.1}% without the guard");
    assert_regulars_are_saved(&comparison);
    assert!(guarded <= 2.0 && unguarded > 4.0);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_flood_that_was_left_alone_is_not_taken_for_normal_when_it_returns() {
    let (victim, flood) = (enforcing(), Flood::forged(Family::V6, Flood::requests(GAME_PORT)));
    let fast_service = UdpService::start(GAME_PORT, Behavior::Answers);
    let crowd = CrowdPlan::udp(GAME_PORT).start(&victim.peer);
    // The service copes with the copies, so nothing shows that they are forged.
    victim.during_waves(&[flood.at(RATE)], || crowd.wait_until_known());
    let (first_counts, first_attacks) = (victim.flood_counts(), victim.attacks());
    drop(fast_service);
    let _slow_service = UdpService::start(GAME_PORT, Behavior::AnswersAtMost(CAPACITY));
    sleep(SECOND / 2);
    assert_everyone_is_saved(&victim.compare(&crowd, &[flood.at(RATE)], OVERLOAD_REACTION));
    assert_eq!(first_counts.0, first_counts.1, "copies were dropped while the service coped");
    assert!(first_attacks.is_empty(), "{first_attacks:?}");
}
