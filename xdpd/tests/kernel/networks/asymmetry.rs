//! Servers whose answers do not pass through xdpd.

use std::thread::sleep;

use xdpd_lab::attack::{
    Behavior, Comparison, CrowdPlan, Flood, Forwarding, GAME_PORT, REACTION, TCP_PORT, UDP_PORT,
    UdpService, Victim, customer,
};

use super::for_each;
use crate::guard::checks::{
    assert_no_attack, assert_rush_passes, assert_stopped, assert_undisturbed,
};
use crate::guard::{RATE, SECOND, stay_on_one_cpu};

fn one_way(forwarding: Forwarding) -> Victim {
    let mut victim = Victim::behind(forwarding, "mode = 'report'\nthreshold = '1000/s'");
    victim.clients.stop();
    victim.answer_another_way();
    victim.daemon.ctl("guard set --mode enforce");
    victim
}

#[needs(host_tools, idle_cpus)]
#[test]
fn real_clients_are_left_alone_and_forged_syns_are_still_stopped() {
    for_each([Forwarding::Kernel, Forwarding::Forward], |forwarding| {
        stay_on_one_cpu();
        // The server's answers were seen until a moment ago, as before a change of routes.
        let victim = one_way(forwarding);
        let plans = [CrowdPlan::tcp(TCP_PORT), CrowdPlan::udp(UDP_PORT)];
        let (start, [web, players]) =
            (std::time::Instant::now(), plans.map(|plan| plan.start(&victim.peer)));
        sleep(2 * SECOND);
        assert_no_attack(&victim.daemon);
        let services = victim.daemon.ctl("guard services --dst 198.18.0.1").stdout;
        assert!(
            services.lines().any(|line| line.contains(" 7080 ") && line.contains("unseen")),
            "{services}"
        );

        let flood = Flood::generated(Flood::syns(TCP_PORT..TCP_PORT + 1));
        let comparison: Comparison = victim.compare(&web, &[flood.at(15_000)], REACTION);
        assert_stopped(&comparison, &["forged"]);
        // A client that lost its first SYN would have waited for a second.
        assert!(comparison.guarded.turnout.newcomers.first_try() > 99.0);
        assert_undisturbed(&players.turnout(start..start + 4 * SECOND));
    });
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_rush_at_an_idle_udp_server_is_no_attack() {
    let victim = one_way(Forwarding::Kernel);
    let _neighbors_clients = CrowdPlan::tcp(TCP_PORT).start(&victim.peer);
    let _game = victim.server.inside(|| UdpService::start(GAME_PORT, Behavior::Silent));
    sleep(4 * SECOND);
    let rush = Flood::aimed(|_| customer(7), Flood::requests(GAME_PORT));
    assert_rush_passes(&victim, rush.at(RATE));
    assert_no_attack(&victim.daemon);
}
