//! Traffic that the guard must not drop.

use std::net::{TcpListener, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt::RcvBuf};
use xdpd_lab::attack::{Clients, Errand, Flood, UDP_PORT, Victim};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Peer, eventually};

use super::{REFLECTION, SEARCH_TIME, attacks, learned, measures, stops, until_stopped};
use crate::connections::network::{sysctl, with_timeout};
use crate::support::testbed::transfer;

fn until_it_cannot_tell(victim: &Victim) {
    let note = || victim.guard()["attack"]["note"].to_string();
    eventually("the guard says that it cannot tell", || note().contains("cannot tell"));
    assert_eq!(measures(victim), [""; 0]);
}

#[needs(host_tools)]
#[test]
fn a_rush_of_real_clients_and_a_bulk_transfer_get_no_rule() {
    let mut victim = learned("mode = 'enforce'");
    victim.daemon.ctl("guard set --threshold 1000/s");
    let (start, listener) = (Instant::now(), TcpListener::bind("[::]:5201").unwrap());
    // A window beyond the veth's ring of 256 frames would overflow it, and lose clients' datagrams.
    setsockopt(&listener, RcvBuf, &(128 << 10)).unwrap();
    transfer(&victim.peer.namespace, &listener, victim.peer.address(1).into(), 200_000_000);
    for errand in [Errand::Download, Errand::Lookup, Errand::TcpRequest, Errand::UdpRequest] {
        let mut rush = Clients::start(&victim.peer, &[errand; 3], Duration::ZERO);
        sleep(2 * SEARCH_TIME);
        rush.stop();
        assert_eq!(rush.tally(start).failed, []);
        // Neither answers to the host's own requests nor SYNs that become connections count as an
        // attack.
        assert!(
            errand != Errand::TcpRequest || attacks(&victim).is_empty(),
            "{:?}",
            attacks(&victim)
        );
    }
    victim.clients.stop();
    assert_eq!(victim.clients.tally(start).failed, []);
    assert!(attacks(&victim).iter().all(|attack| attack["rules"].as_array().unwrap().is_empty()));
    victim.daemon.expect("dropped_packets_total", 0);
}

#[needs(host_tools)]
#[test]
fn a_flood_that_looks_real_is_reported_and_left_alone() {
    let victim = learned("mode = 'enforce'");
    let flood = Flood::generated(|packet, random| Packet {
        payload: Errand::request(random.u64(..1000)).into(),
        ..packet
    });
    victim.during(&flood, || until_it_cannot_tell(&victim));
    assert!(victim.daemon.log().contains("cannot tell"));
    victim.daemon.expect("dropped_packets_total", 0);
}

#[needs(host_tools)]
#[test]
fn excluded_sources_and_established_exchanges_pass_a_rule_that_fits_them() {
    let victim = learned(
        "mode = 'enforce'\nexclude = ['@friends']\n[sets.friends]\nentries = ['192.0.2.0/24']",
    );
    let from = |src: &'static str| {
        move |packet: Packet| Packet { sport: 1900, payload: vec![1; 300], ..packet.from(src) }
    };
    victim.during(&Flood::generated(|packet, _| from("192.0.2.7")(packet)), || sleep(SEARCH_TIME));
    assert!(attacks(&victim).is_empty());

    let flood = Flood::generated(|packet, _| Packet { sport: 1900, dport: 9, ..packet });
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

/// A victim that routes to a container, and forwards its own UDP port 5000 there with DNAT.
pub fn router() -> (Victim, Peer) {
    let victim = super::victim("mode = 'enforce'");
    sysctl("ipv4/ip_forward", "1");
    let container = victim.lab.peer(1);
    let nat = "table ip nat { chain in { type nat hook prerouting priority -100; udp dport 5000 dnat to 198.18.1.2; }; }";
    victim.lab.load_nftables(nat);
    victim.learn();
    (victim, container)
}

#[needs(host_tools)]
#[test]
fn on_a_host_that_forwards_a_missing_socket_proves_nothing() {
    let (victim, container) = router();
    let receiver = container.namespace.inside(|| UdpSocket::bind("0.0.0.0:5000")).unwrap();
    let stream = Flood::generated(|packet, random| {
        let dst = ["198.18.0.1", "198.18.1.2"][random.usize(..2)];
        Packet {
            sport: 40_000,
            payload: vec![0x47; 1316],
            ..packet.from("203.0.113.9").to(dst, 5000)
        }
    });
    victim.during(&stream, || until_it_cannot_tell(&victim));
    assert_eq!(with_timeout(receiver).recv(&mut [0; 2000]).unwrap(), 1316);
    victim.daemon.expect("dropped_packets_total", 0);
}

#[needs(host_tools)]
#[test]
fn report_does_all_but_enforce() {
    let victim = learned("mode = 'report'");
    victim.during(&Flood::named(REFLECTION), || {
        eventually("a rule would have dropped packets", || {
            victim.guard()["attack"]["rules"][0]["packets"].as_u64() > Some(0)
        });
        assert!(victim.residue(SEARCH_TIME) > 0.9);
        let (metrics, log) = (victim.daemon.metrics(), victim.daemon.ctl("guard log").stdout);
        assert_eq!(
            ["guard_attack_active", "guard_rules", "dropped_packets_total"]
                .map(|name| metrics.sum(name)),
            [1, 0, 0]
        );
        assert!(
            log.contains("would have dropped")
                && log.contains(&format!("sport 1900 dport {UDP_PORT}")),
            "{log}"
        );
        victim.daemon.ctl("guard set --mode enforce");
        until_stopped(&victim, "a reported flood");
    });
    assert_eq!(attacks(&victim).len(), 1);
}
