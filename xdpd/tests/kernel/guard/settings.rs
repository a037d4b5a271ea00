//! How the guard's measures fit with its mode, its exclusions and the operator's policy.

use std::net::UdpSocket;
use std::thread::sleep;

use xdpd_lab::attack::{Flood, TCP_PORT, UDP_PORT};
use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Program, eventually};

use super::checks::measures;
use super::{ENFORCE, REFLECTION, SEARCH_TIME, stops, until_stopped, victim};
use crate::connections::network::with_timeout;

#[needs(host_tools)]
#[test]
fn its_rules_open_nothing_that_the_policy_closes() {
    let victim = victim(ENFORCE);
    for flood in ["SYNs like a real client's", "Pings"] {
        stops(&victim, flood, &Flood::named(flood));
    }
    // Pings are limited and not dropped, so that a real one may pass.
    assert!(measures(&victim.attacks()).contains(&"limit"));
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
fn excluded_sources_and_established_exchanges_pass_a_rule_that_fits_them() {
    let victim = victim(
        "mode = 'enforce'\nexclude = ['@friends']\n[sets.friends]\nentries = ['192.0.2.0/24']",
    );
    let at_closed_port = |packet| Packet { sport: 1900, dport: 9, ..packet };
    let from_a_friend = Flood::generated(|packet, _| at_closed_port(packet.from("192.0.2.7")));
    victim.during(&from_a_friend, || sleep(2 * SEARCH_TIME));
    assert!(victim.attacks().is_empty());

    let flood = Flood::generated(|packet, _| at_closed_port(packet));
    stops(&victim, "a flood at a closed port", &flood);
    let action = |flags: &str| {
        let line = format!("explain --proto udp --sport 1900 --dst 198.18.0.1 --dport 9 {flags}");
        victim.daemon.json(&line)["action"].clone()
    };
    assert_eq!(["--src 203.0.113.9", "--src 192.0.2.7"].map(action), ["drop", "pass"]);
    victim.daemon.ctl("guard set --exclude 203.0.113.0/24");
    assert_eq!(["--src 203.0.113.9", "--src 198.51.100.1"].map(action), ["pass", "drop"]);

    let (client, server) = (
        with_timeout(UdpSocket::bind("0.0.0.0:9").unwrap()),
        victim.peer.namespace.inside(|| UdpSocket::bind("0.0.0.0:1900")).unwrap(),
    );
    client.send_to(b"question", (victim.peer.address(2), 1900)).unwrap();
    server.send_to(b"answer", server.recv_from(&mut [0; 8]).unwrap().1).unwrap();
    assert_eq!(client.recv(&mut [0; 8]).unwrap(), 6);
}

#[needs(host_tools)]
#[test]
fn report_does_all_but_enforce() {
    let victim = victim("mode = 'report'");
    victim.during(&Flood::named(REFLECTION), || {
        eventually("a rule would have dropped packets", || {
            let has_counted =
                |attack: &serde_json::Value| attack["rules"][0]["packets"].as_u64() > Some(0);
            victim.attacks().iter().any(has_counted)
        });
        assert!(victim.residue(SEARCH_TIME) > 0.9);
        let (metrics, log) = (victim.daemon.metrics(), victim.daemon.ctl("guard log").stdout);
        assert_eq!(
            ["guard_attack_active", "guard_rules", "dropped_packets_total"]
                .map(|name| metrics.sum(name)),
            [1, 0, 0]
        );
        assert!(log.contains("would have dropped") && log.contains("sport 1900"), "{log}");
        victim.daemon.ctl("guard set --mode enforce");
        until_stopped(&victim, "a reported flood");
    });
    assert_eq!(victim.attacks().len(), 1);
}
