//! Upgrades from a release that has a feed, a fleet, tracked flows and an ongoing attack.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use xdpd_lab::attack::{Flood, UDP_PORT};
use xdpd_lab::fleet::Cluster;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Peer, Program, Web, eventually};

use super::{Build, incompatibility, upgrade};
use crate::lifecycle::no_gap::fixture::DaemonUnderTraffic;
use crate::support::probe::{drops, problems};
use crate::support::testbed::TIMEOUT;

/// The flood and the tracked flow use eth0. The guard excludes the fixture's traffic on eth1.
const CONFIG: &str = "
    [interfaces.eth0]
    [sets.block]
    urls = ['http://127.0.0.1/feed.txt']
    [guard]
    mode = 'enforce'
    threshold = '2000/s'
    hold = '1h'
    exclude = ['198.18.1.0/24']
    [fleet]
    endpoints = ['https://127.0.0.1:2379']
    name = 'edge'
    ca = 'ca.pem'
    cert = 'edge.pem'
    key = 'edge.key'";
const SETUP_COMMANDS: [&str; 4] = [
    "block 10.8.0.1 --fleet --by waf --reason injection",
    "rule add foe --src 10.8.0.2 --action drop --fleet",
    "rule add replies --interfaces eth0 --dport 5555 --state established --action pass",
    "rule add unasked --interfaces eth0 --dport 5555 --action drop",
];
const LISTINGS: [&str; 4] = ["set list block", "rule list", "why 10.8.0.1", "why 10.9.0.1"];
const REFLECTION: &str = "SSDP reflection at the service";

/// Sends 10,000 packets a second while `work` runs, and for two minutes at most.
fn under_attack<T>(peer: &Peer, work: impl FnOnce() -> T) -> T {
    let (flood, wire, is_over) = (Flood::named(REFLECTION), peer.wire(), AtomicBool::new(false));
    let send = || {
        let (start, mut frames) = (Instant::now(), flood.0.iter().cycle());
        while !is_over.load(Ordering::SeqCst) && start.elapsed() < Duration::from_secs(120) {
            wire.send(frames.by_ref().take(50));
            thread::sleep(Duration::from_millis(5));
        }
    };
    thread::scope(|scope| {
        scope.spawn(send);
        let outcome = work();
        is_over.store(true, Ordering::SeqCst);
        outcome
    })
}

/// The release's guard has to see some real requests before it can tell the flood from them.
fn show_calm_traffic(peer: &Peer, daemon: &Daemon) {
    let wire = peer.wire();
    eventually("the guard knows calm traffic", || {
        wire.send((40_000..40_020).map(|sport| Packet { sport, ..peer.udp(UDP_PORT) }.bytes()));
        thread::sleep(Duration::from_millis(20));
        daemon.json("guard status")["interfaces"][0]["calm_samples"].as_u64() > Some(450)
    });
}

fn stops_the_flood(daemon: &Daemon) -> bool {
    daemon.program("eth0").verdict(&Flood::named(REFLECTION).0[0]) == Program::DROP
}

/// Waits for the fleet and the feed, and then adds bans and rules.
fn fill(daemon: &Daemon) {
    eventually("it has joined the fleet", || daemon.json("status")["fleet"]["connected"] == true);
    eventually("it has the feed", || daemon.json("status")["feeds"][0]["entries"] == 1);
    SETUP_COMMANDS.iter().for_each(|line| drop(daemon.ctl(line)));
}

fn attacks(daemon: &Daemon) -> Vec<Value> {
    daemon.json("guard log")["attacks"].as_array().unwrap().clone()
}

#[needs(release, host_tools)]
#[test]
fn feeds_the_fleet_flows_and_an_attack_outlast_an_upgrade_under_traffic() {
    let lab = Lab::enter();
    let (peer, mut cluster, web) = (lab.peer(0), Cluster::start(&lab), Web::start(&lab, ""));
    web.publish("feed.txt", "10.9.0.1\n");
    lab.write("more-services.toml", CONFIG);
    let mut daemon = Build::release().daemon(&lab, "");
    daemon.launcher.splice(..0, ["env", "NO_PROXY=*"].map(Into::into));
    let mut fixture = DaemonUnderTraffic::start_with(&lab, daemon);
    fill(&fixture.daemon);
    show_calm_traffic(&peer, &fixture.daemon);
    let client = UdpSocket::bind("0.0.0.0:5555").unwrap();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();

    under_attack(&peer, || {
        eventually("the release stops the flood", || stops_the_flood(&fixture.daemon));
        client.send_to(b"question", (peer.address(2), 53)).unwrap();
        let listings = LISTINGS.map(|line| fixture.daemon.json(line));
        let attack = attacks(&fixture.daemon).remove(0);
        // Stop etcd, so that the new daemon can have the fleet's records only from the release's
        // stored copy.
        cluster.stop();
        fixture.traffic.flow();
        fixture.check_counters();

        upgrade(&mut fixture.daemon);
        fixture.check_counters();
        assert!(stops_the_flood(&fixture.daemon));
        for (line, old) in LISTINGS.iter().zip(&listings) {
            assert_eq!(
                incompatibility(old, &fixture.daemon.json(line), &["packets", "bytes"]),
                None,
                "{line}"
            );
        }
        let dropped = |attack: &Value| attack["volume"]["dropped_packets"].as_u64().unwrap();
        let at_the_start = dropped(&attacks(&fixture.daemon)[0]);
        eventually("it counts on", || dropped(&attacks(&fixture.daemon)[0]) > at_the_start);
        let [now] = &attacks(&fixture.daemon)[..] else { panic!("the attack was logged again") };
        assert!(now["started_at"] == attack["started_at"] && now["ended_at"].is_null(), "{now}");
    });
    let from_port = |sport| Packet { sport, ..peer.udp(5555) }.bytes();
    peer.wire().send([from_port(54), from_port(53)]);
    assert_eq!(client.recv_from(&mut [0; 64]).unwrap().1.port(), 53, "only the answer passes");
    fixture.end_traffic();

    assert!(["10.8.0.1", "10.8.0.2", "10.9.0.1"].iter().all(|source| drops("eth0", source)));
    assert_eq!(web.requests().len(), 1, "the feed keeps to its schedule");
    cluster.resume();
    let is_connected = || fixture.daemon.json("status")["fleet"]["connected"] == true;
    eventually("it is back in the fleet", || {
        is_connected() && problems(&fixture.daemon).is_empty()
    });
    fixture.daemon.ctl("unblock 10.8.0.1 --fleet --by waf");
    assert!(!drops("eth0", "10.8.0.1"));
}
