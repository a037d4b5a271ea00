//! The guard, a service or a flood starts or ends while traffic goes on.

use std::thread::sleep;
use std::time::{Duration, Instant};

use xdpd_lab::attack::{
    Behavior, CrowdPlan, Flood, GAME_PORT, REACTION, TcpService, UDP_PORT, UdpService, Victim,
};
use xdpd_lab::within;

use super::checks::{
    assert_all_arrived, assert_at_least, assert_evidence, assert_served, assert_stopped,
    assert_undisturbed,
};
use super::{
    CLOSED_PORTS, ENFORCE, RATE, SECOND, at_closed_ports, enforcing, known_crowd, real_requests,
};

#[needs(host_tools, idle_cpus)]
#[test]
fn junk_is_stopped_when_the_guard_starts_in_it_and_when_it_changes_after_a_restart() {
    let mut victim = Victim::start("mode = 'off'");
    let crowd = CrowdPlan::udp(UDP_PORT).only_newcomers(1000).start(&victim.peer);
    let [first, second] = [100..101, 300..400].map(|bytes| Flood::generated(Flood::junk(bytes)));
    let phase = victim.during_waves(&[first.at(RATE)], || {
        println!("Before the guard:\n{}", victim.measure(&crowd, SECOND / 2));
        victim.daemon.ctl("guard set --mode enforce");
        sleep(REACTION);
        victim.measure(&crowd, SECOND)
    });
    println!("Turned on:\n{phase}");
    assert_at_least("% of the flood stopped", phase.stopped, 99.0);
    assert_served(&phase.turnout);

    victim.daemon.stop();
    victim.daemon.resume();
    assert_stopped(&victim.compare(&crowd, &[second.at(RATE)], REACTION), &["ignored", "forged"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_service_that_restarts_under_load_is_reachable_at_once() {
    let (victim, load) = (enforcing(), real_requests(GAME_PORT));
    let service = UdpService::start(GAME_PORT, Behavior::Answers);
    let crowd = CrowdPlan::udp(GAME_PORT).start(&victim.peer);
    let (delay, turnout) = victim.during_waves(&[load.at(RATE)], || {
        sleep(SECOND);
        drop(service);
        sleep(3 * SECOND / 2);
        let (_service, back) = (UdpService::start(GAME_PORT, Behavior::Answers), Instant::now());
        let turnout = crowd.turnout(back..back + SECOND);
        (crowd.first_answer_after(back), turnout)
    });
    println!("The first answer came after {delay:?}. In the first second:\n{turnout}");
    assert_undisturbed(&turnout);
    assert_all_arrived(&victim);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_port_that_opens_during_a_flood_at_closed_ports_is_reachable_within_a_second() {
    const PORT: u16 = CLOSED_PORTS.start + 5000;
    let victim = enforcing();
    let (udp, syns) = (at_closed_ports(), Flood::generated(Flood::syns(CLOSED_PORTS)));
    let both = udp.0.into_iter().zip(syns.0).flat_map(<[_; 2]>::from);
    victim.during_waves(&[Flood(both.collect()).at(RATE)], || {
        sleep(REACTION);
        let before = 100.0 * (1.0 - victim.residue(SECOND / 2));
        let _services = (UdpService::start(PORT, Behavior::Answers), TcpService::start(PORT));
        let (opened, plans) = (Instant::now(), [CrowdPlan::udp(PORT), CrowdPlan::tcp(PORT)]);
        let crowds = plans.map(|plan| plan.only_newcomers(300).start(&victim.peer));
        sleep(SECOND);
        let after = 100.0 * (1.0 - victim.residue(SECOND));
        println!("{before:.2}% of the flood was stopped before the port opened, {after:.2}% after");
        for (plan, crowd) in plans.iter().zip(&crowds) {
            let turnout = crowd.turnout(opened + SECOND..opened + 2 * SECOND);
            let delay = crowd.first_answer_after(opened);
            println!("{:?}: the first answer came after {delay:?}\n{turnout}", plan.transport);
            assert!(delay.is_some_and(|delay| delay <= SECOND));
            assert_served(&turnout);
        }
        assert_at_least("% of the flood stopped", before.min(after), 99.0);
    });
    assert_evidence(&victim.attacks(), &["refused"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn every_measure_is_gone_after_the_hold_although_a_rush_goes_on() {
    const HOLD: Duration = Duration::from_secs(2);
    let victim = Victim::start(&format!("{ENFORCE}\nhold = '2s'"));
    let (junk, rush) = (Flood::generated(Flood::junk(32..33)), real_requests(UDP_PORT));
    let crowd = known_crowd(&victim, CrowdPlan::udp(UDP_PORT));
    let flooded = victim.during_waves(&[junk.at(RATE)], || {
        sleep(REACTION);
        victim.measure(&crowd, SECOND / 2)
    });
    println!("In the flood:\n{flooded}");
    assert_at_least("% of the flood stopped", flooded.stopped, 99.0);

    let ended = Instant::now();
    victim.during_waves(&[rush.at(RATE)], || {
        let is_over = || {
            victim.guard()["rules"] == 0
                && victim.attacks().iter().all(|attack| attack["ended_at"].is_string())
        };
        // The guard needs its reaction time to see the end, as it does to see the start.
        assert!(within(HOLD + REACTION, is_over), "a measure outlasts the hold");
        println!("The measures were gone {:.1?} after the flood", ended.elapsed());
        let dropped = victim.daemon.metrics().sum("dropped_packets_total");
        let calm = victim.measure(&crowd, SECOND);
        println!("In the rush:\n{calm}");
        assert_undisturbed(&calm.turnout);
        assert_eq!(victim.daemon.metrics().sum("dropped_packets_total"), dropped);
        assert!(is_over());
    });
}
