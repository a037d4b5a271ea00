//! The floods that are stopped at a host are stopped for a server behind it, however it forwards.

use std::thread::sleep;
use std::time::Instant;

use xdpd_lab::attack::{
    Behavior, CrowdPlan, Family, Flood, Forwarding, GAME_PORT, OVERLOAD_REACTION, REACTION,
    TCP_PORT, UDP_PORT, UdpService, Victim, real_addresses,
};
use xdpd_lab::frame::Packet;

use super::{destinations, for_each, router};
use crate::guard::checks::{
    assert_at_least, assert_evidence, assert_served, assert_stopped, measures,
    print_and_check_control,
};
use crate::guard::{ENFORCE, RATE, SECOND, known_crowd, stay_on_one_cpu, stops};

#[needs(host_tools, idle_cpus)]
#[test]
fn forged_syns_and_junk_are_stopped_in_every_way_of_forwarding() {
    for_each(Forwarding::ALL, |forwarding| {
        let victim = Victim::behind(forwarding, ENFORCE);
        let small = |plan| CrowdPlan { regulars: 400, newcomers_per_second: 100, ..plan };
        let web = small(CrowdPlan::tcp(TCP_PORT)).start(&victim.peer);
        let players = known_crowd(&victim, small(CrowdPlan::udp(UDP_PORT)));
        let flood = Flood::generated(|packet, random| match random.bool() {
            true => Flood::syns(TCP_PORT..TCP_PORT + 1)(packet, random),
            false => Packet { payload: b"JUNK".repeat(8), ..packet },
        });
        let start = Instant::now();
        let comparison = victim.compare(&players, &[flood.at(RATE)], REACTION);
        assert_stopped(&comparison, &["ignored"]);
        assert_evidence(&comparison.attacks, &["forged"]);
        assert_eq!(destinations(&comparison.attacks), ["198.18.0.1"]);
        assert!(measures(&comparison.attacks).contains(&"signature"));
        assert_served(&web.turnout(start..start + 2 * SECOND));
    });
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_victim_whose_firewall_drops_in_silence_is_protected() {
    stay_on_one_cpu();
    let (mut victim, start) = (
        Victim::behind(Forwarding::Forward, "mode = 'enforce'\nthreshold = '4000/s'"),
        Instant::now(),
    );
    victim.rate = 10_000;
    victim.drop_in_silence();
    sleep(3 * SECOND / 2);
    let one_port = Flood::generated(|packet, _| Packet { dport: 80, ..packet });
    let syns = Flood::generated(Flood::syns(10_000..30_000));
    let named = [
        "NTP reflection at closed ports",
        "ACKs at the service",
        "RSTs at the service",
        "Pings",
        "Random ICMP",
        "Later fragments",
        "Random protocols",
        "IPv6: SYNs",
    ];
    let floods = named.map(|name| (name, Flood::named(name)));
    for (name, flood) in [("UDP at one closed port", one_port), ("SYNs at closed ports", syns)]
        .into_iter()
        .chain(floods)
    {
        let began = Instant::now();
        println!("{name}: stopped after {:.2?}", stops(&victim, name, &flood) - began);
    }
    victim.clients.stop();
    assert_eq!(victim.clients.tally(start).failed, []);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_botnet_at_a_closed_port_is_stopped_by_the_few_errors_that_it_draws() {
    let victim = router("");
    let flood = Flood::from_sources(&real_addresses(Family::V4, 200), |packet, _| Packet {
        dport: 80,
        ..packet
    });
    let crowd = CrowdPlan::udp(UDP_PORT).only_newcomers(200).start(&victim.peer);
    assert_stopped(&victim.compare(&crowd, &[flood.at(RATE)], REACTION), &["refused"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn known_clients_of_an_overloaded_server_are_served() {
    let victim = Victim::behind(Forwarding::Route, ENFORCE);
    let _service =
        victim.server.inside(|| UdpService::start(GAME_PORT, Behavior::AnswersAtMost(5000)));
    let crowd = known_crowd(&victim, CrowdPlan::udp(GAME_PORT));
    let flood = Flood::generated(Flood::requests(GAME_PORT));
    let comparison = victim.compare(&crowd, &[flood.at(25_000)], OVERLOAD_REACTION);
    print_and_check_control(&comparison);
    assert!(comparison.unguarded.turnout.regulars.first_try() < 50.0);
    assert_at_least(
        "% of regulars served at once",
        comparison.guarded.turnout.regulars.first_try(),
        99.0,
    );
    assert_at_least(
        "% of newcomers served",
        comparison.guarded.turnout.newcomers.three_tries(),
        98.0,
    );
    assert_evidence(&comparison.attacks, &["overload"]);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn forged_queries_are_stopped_at_a_dns_server_that_answers_them() {
    let victim = Victim::behind(Forwarding::Bridge, ENFORCE);
    let _service = victim.server.inside(|| UdpService::start(53, Behavior::Answers));
    let crowd = known_crowd(&victim, CrowdPlan::udp(53));
    let flood = Flood::generated(Flood::requests(53));
    assert_stopped(&victim.compare(&crowd, &[flood.at(RATE)], OVERLOAD_REACTION), &["forged"]);
}
