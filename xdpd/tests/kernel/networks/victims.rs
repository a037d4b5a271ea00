//! Each victim by itself: small ones, many at once, and floods that are spread over a prefix.

use std::net::IpAddr;
use std::thread::sleep;
use std::time::Instant;

use fastrand::Rng;
use itertools::Itertools;
use xdpd_lab::attack::{
    CrowdPlan, Flood, REACTION, TCP_PORT, UDP_PORT, Victim, customer, customer6, victim_number,
};
use xdpd_lab::eventually;

use super::{destinations, for_each, router};
use crate::guard::checks::{
    assert_at_least, assert_evidence, assert_served, assert_stopped, assert_undisturbed,
};
use crate::guard::{RATE, SECOND, stay_on_one_cpu, stops, until_stopped};

/// Starts real clients of the customers with this number.
fn visitors(victim: &Victim, plan: CrowdPlan, number: u16) -> xdpd_lab::attack::Crowd {
    plan.only_newcomers(300).start_at(&victim.peer, [customer(number), customer6(number)])
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_small_customers_flood_is_found_beside_twenty_times_as_much_and_touches_no_neighbor() {
    let victim = router("networks.small = { prefixes = ['10.1.0.8/29'], threshold = '2000/s' }");
    let (others, flood) =
        (Flood::busy_customers(4096), Flood::aimed(|_| customer(9), Flood::closed_ports));
    let neighbor = visitors(&victim, CrowdPlan::udp(UDP_PORT), 10);
    let (start, stopped_at) = victim.beside(others.at(60_000), || {
        sleep(3 * SECOND / 2);
        (
            Instant::now(),
            victim.during_waves(&[flood.at(3000)], || until_stopped(&victim, "the flood")),
        )
    });
    println!("stopped after {:.2?}", stopped_at - start);
    let attacks = victim.attacks();
    assert_eq!(destinations(&attacks), ["10.1.0.9"]);
    assert_eq!(attacks[0]["network"], "small");
    assert_served(&neighbor.turnout(start..stopped_at));
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_spread_flood_is_one_attack_on_its_prefix() {
    type Aim = fn(&mut Rng) -> IpAddr;
    let (in_24, in_16, in_48): (Aim, Aim, Aim) = (
        |random| customer(random.u16(0x500..0x600)),
        |random| customer(random.u16(..)),
        |random| customer6(random.u16(..)),
    );
    let cases = [
        ("10.1.5.0/24", Flood::aimed(in_24, Flood::closed_ports), CrowdPlan::udp(UDP_PORT)),
        (
            "10.1.5.0/24",
            Flood::aimed(in_24, Flood::syns(TCP_PORT..TCP_PORT + 1)),
            CrowdPlan::tcp(TCP_PORT),
        ),
        ("10.1.0.0/16", Flood::aimed(in_16, Flood::reflection(123)), CrowdPlan::tcp(TCP_PORT)),
        ("2001:db8:c::/48", Flood::aimed(in_48, Flood::closed_ports), CrowdPlan::udp(UDP_PORT)),
    ];
    for_each(0..cases.len(), |number| {
        let (prefix, flood, plan) = &cases[number];
        let victim = router("");
        victim.drop_in_silence();
        let crowd = visitors(&victim, *plan, 0x507);
        sleep(3 * SECOND / 2);
        let comparison = victim.compare(&crowd, &[flood.at(RATE)], REACTION);
        assert_stopped(&comparison, &["refused", "forged"]);
        assert_eq!(destinations(&comparison.attacks), [*prefix]);
        assert_undisturbed(&comparison.guarded.turnout);
    });
}

#[needs(host_tools, idle_cpus)]
#[test]
fn each_of_256_victims_gets_rules_of_its_own() {
    let victim = router("threshold = '100/s'");
    victim.refuse_without_limit();
    let crowd = visitors(&victim, CrowdPlan::udp(UDP_PORT), 9);
    sleep(3 * SECOND / 2);
    let (start, flood) = (Instant::now(), Flood::at_many(256));
    let phase = victim.during_waves(&[flood.at(45_000)], || {
        eventually("every vector has its rule", || victim.guard()["rules"].as_u64() >= Some(512));
        println!("512 rules after {:.2?}", start.elapsed());
        victim.measure(&crowd, SECOND)
    });
    println!("{phase}");
    assert_at_least("% stopped", phase.stopped, 99.0);
    assert_served(&phase.turnout);
    let expected = (0..256).map(|number| victim_number(number).to_string()).sorted().collect_vec();
    assert_eq!(destinations(&victim.attacks()).into_iter().sorted().collect_vec(), expected);

    // The first victim gets reflections, and the last one stray segments too.
    let is_guarded = |dst: IpAddr, packet: &str| {
        let line = format!("explain --interface eth0 --dst {dst} {packet}");
        victim.daemon.ctl(&line).stdout.contains("guard-")
    };
    let edges = [
        (9, "--sport 19 --dport 40000 --length 468"),
        (255 * 64 + 9, "--tcp-flags ack --dport 40000"),
    ];
    for (number, packet) in edges {
        let around = [number - 1, number, number + 1].map(customer);
        assert_eq!(around.map(|dst| is_guarded(dst, packet)), [false, true, false], "{packet}");
        assert!(
            !is_guarded([1, 0, 0, 1].into(), packet) && !is_guarded([223, 0, 0, 1].into(), packet)
        );
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn what_an_operators_limit_drops_is_an_attack_and_the_guard_frees_the_limit() {
    stay_on_one_cpu();
    let victim = router("[[rules]]\nname = 'syns'\ninterfaces = 'eth0'\ntcp_flags = 'syn,!ack'\nlimit = { rate = '1000/s' }\naction = 'pass'
        [[rules]]\nname = 'requests'\ninterfaces = 'eth0'\ndst = '10.1.0.2'\nlimit = { rate = '1000/s' }\naction = 'pass'");
    let crowd = CrowdPlan::tcp(TCP_PORT).only_newcomers(200).start(&victim.peer);
    let syns = Flood::generated(Flood::syns(TCP_PORT..TCP_PORT + 1));
    let phase = victim.during_waves(&[syns.at(RATE)], || {
        sleep(2 * SECOND);
        victim.measure(&crowd, SECOND)
    });
    assert_undisturbed(&phase.turnout);
    assert_evidence(&victim.attacks(), &["forged"]);

    // The service answers all that the limit lets through, so there is no other evidence.
    let copies = Flood::aimed(|_| customer(2), Flood::requests(UDP_PORT));
    victim.during_waves(&[copies.at(RATE)], || {
        eventually("it is logged", || victim.attacks().len() == 2)
    });
    let attacks = victim.attacks();
    assert_eq!(destinations(&attacks)[1], "10.1.0.2");
    assert_evidence(&attacks[1..], &["overload"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_reflection_across_a_prefix_that_nobody_uses_is_stopped() {
    let victim = router("");
    victim.drop_in_silence();
    sleep(3 * SECOND);
    let flood = Flood::aimed(|random| customer(random.u16(..)), Flood::reflection(123));
    stops(&victim, "the reflection", &flood);
}
