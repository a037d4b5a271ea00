//! `state` beside netfilter and other TC filters.

use aya::programs::TcAttachType::Egress;
use xdpd_lab::{eventually, run};

use super::network::{DENY, Network, assert_delivers};
use crate::support::probe::{is_linux_6_1, problems};
use crate::support::testbed::{Testbed, detach_tc_program, has_tc_program};

pub fn masquerade(network: &Network) {
    let rules = "table inet nat { chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }; }\n";
    network.bed.lab.load_nftables(rules);
    // Remove the routes to the container, so that only masqueraded traffic gets answers.
    let router = &network.bed.peers[0].namespace;
    router.run("ip route del 198.18.1.0/24");
    router.run("ip -6 route del 2001:db8:1::/64");
}

#[test]
fn a_masqueraded_container_works_and_keeps_its_older_connections() {
    let network = Network::new("");
    masquerade(&network);
    let older =
        network.server_addresses().map(|address| network.connection(network.container(), address));
    network.bed.reload(DENY);
    older.iter().for_each(|[near, far]| assert_delivers(far, near));
    network.check_that_all_works_from(network.container());
    network.check_that_all_works_from(&network.host);
    network.bed.expect("dropped_packets_total", 0);
}

#[test]
fn the_egress_program_shares_its_hook_and_comes_back() {
    let network = Network::new("");
    run("tc qdisc add dev eth0 clsact");
    run("tc filter add dev eth0 egress prio 1 protocol ip u32 match u32 0 0");
    network.bed.reload(DENY);
    let [address, _] = network.server_addresses();
    network.exchange(&network.host, address, false).answer(100);
    network.bed.reload("[interfaces.eth0]");
    assert!(!has_tc_program(Egress) && run("tc filter show dev eth0 egress").contains("u32"));

    network.bed.reload(DENY);
    detach_tc_program("egress");
    eventually("the program is back", || has_tc_program(Egress));
    network.exchange(&network.host, address, false).answer(100);
}

#[also_on(linux_6_1)]
#[test]
fn an_ingress_qdisc_is_in_the_way_only_without_tcx() {
    let bed = Testbed::new(1, "[interfaces.eth0]");
    run("tc qdisc add dev eth0 ingress");
    bed.ctl("rule add web --proto tcp --dport 80 --syncookies --action pass");
    assert_eq!(problems(&bed).contains("tc qdisc add dev eth0 clsact"), is_linux_6_1());
    let ran = bed.try_ctl("rule add replies --state established --action pass");
    match is_linux_6_1() {
        true => drop(ran.ends(1, &["tc qdisc add dev eth0 clsact"])),
        false => drop(ran.ok()),
    }
    assert_eq!(has_tc_program(Egress), !is_linux_6_1());
}
