//! `state` beside netfilter and other TC filters, whose tools the guests lack.

use xdpd_lab::{eventually, run};

use super::network::{DENY, Network, speak};
use crate::no_gap::holdings::PINS;

fn masquerade(network: &Network) {
    let rules = "table inet nat { chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }; }\n";
    run(&format!("nft -f {}", network.bed.lab.write("nat", rules).display()));
    // Nothing finds its way back untranslated.
    let router = &network.bed.peers[0].namespace;
    router.run("ip route del 198.18.1.0/24");
    router.run("ip -6 route del 2001:db8:1::/64");
}

#[test]
fn a_masqueraded_container_works_and_keeps_its_older_connections() {
    let network = Network::new("");
    masquerade(&network);
    let older = network.server_addresses().map(|it| network.connection(network.container(), it));
    network.bed.reload(DENY);
    older.iter().for_each(|[near, far]| speak(far, near));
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
    assert!(run("tc filter show dev eth0 egress").contains("u32"));

    let pins = || std::fs::read_dir(format!("{PINS}/egress")).unwrap().map(|it| it.unwrap().path());
    xdpd_lab::detach_link(&pins().next().unwrap());
    let passed = || network.bed.metrics().sum("packets_total action=pass");
    eventually("the program is back", || {
        let (exchange, before) = (network.exchange(&network.host, address, false), passed());
        exchange.send(100);
        passed() > before
    });
    network.bed.reload("[interfaces.eth0]");
    assert_eq!(pins().count(), 0);
    assert!(run("tc filter show dev eth0 egress").contains("u32"));
}
