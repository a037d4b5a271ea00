//! Real traffic at the host's own services, which the guard must not drop.

use std::net::{SocketAddr, TcpListener};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt::RcvBuf};
use xdpd_lab::attack::{
    Behavior, Clients, CrowdPlan, Errand, Family, Flood, GAME_PORT, REACTION, TCP_PORT, UDP_PORT,
    UdpService, Victim, real_addresses,
};
use xdpd_lab::frame::{ACK, Packet, TCP};

use super::checks::{
    assert_all_arrived, assert_no_attack, assert_rush_passes, assert_stopped, assert_undisturbed,
    measures,
};
use super::{
    ENFORCE, RATE, SECOND, at_closed_ports, enforcing, real_requests, until_stopped, victim,
};
use crate::real_programs::harness::clients::connect_from;
use crate::support::testbed::transfer;

/// A login is a valid request, and longer than the usual ones.
const LOGIN_BYTES: usize = 200;

/// Logins from 30,000 clients that have not been here before.
fn logins() -> Flood {
    Flood::from_sources(&real_addresses(Family::V4, 30_000), |packet, random| {
        let login = Flood::requests(UDP_PORT)(packet, random);
        login.with(|login| login.payload.resize(LOGIN_BYTES, 0))
    })
}

fn login_crowd() -> CrowdPlan {
    CrowdPlan { request_bytes: LOGIN_BYTES, ..CrowdPlan::udp(UDP_PORT).only_newcomers(600) }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_crowd_of_logins_of_one_new_size_passes() {
    let (victim, logins) = (enforcing(), logins());
    let _usual = CrowdPlan::udp(UDP_PORT).start(&victim.peer);
    sleep(SECOND);
    let (start, crowd) = (Instant::now(), login_crowd().start(&victim.peer));
    assert_rush_passes(&victim, logins.at(RATE));
    let turnout = crowd.turnout(start..Instant::now());
    println!("{turnout}");
    assert_undisturbed(&turnout);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn logins_pass_during_a_flood_at_closed_ports() {
    let (victim, flood) = (enforcing(), at_closed_ports());
    let _usual = CrowdPlan::udp(UDP_PORT).start(&victim.peer);
    sleep(SECOND);
    let comparison =
        victim.compare(&login_crowd().start(&victim.peer), &[flood.at(RATE)], REACTION);
    assert_stopped(&comparison, &["refused"]);
    assert_undisturbed(&comparison.onset);
    assert_undisturbed(&comparison.guarded.turnout);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_crowd_that_passes_the_threshold_for_a_second_and_then_stays_loses_nothing() {
    let (victim, logins) = (Victim::start(&format!("{ENFORCE}\nhold = '1s'")), logins());
    victim.during_waves(&[logins.at(RATE).lasting(SECOND), logins.at(6000)], || sleep(3 * SECOND));
    assert!(assert_all_arrived(&victim) > 32_000);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn players_reach_a_standby_server_that_has_seen_only_health_checks() {
    let (victim, players) = (enforcing(), real_requests(GAME_PORT));
    let service = UdpService::start(GAME_PORT, Behavior::Answers);
    let checks = Flood::from_sources(&real_addresses(Family::V4, 1), |packet, _| {
        packet.with(|check| (check.dport, check.payload) = (GAME_PORT, b"LAB1 ping".into()))
    });
    victim.during_waves(&[checks.at(50)], || sleep(SECOND));
    assert_rush_passes(&victim, players.at(RATE));
    assert_eq!(service.take_counts().len(), 4001);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn the_ordinary_losses_of_a_default_socket_buffer_are_no_attack() {
    let (victim, players) = (enforcing(), real_requests(GAME_PORT));
    let service = UdpService::start(GAME_PORT, Behavior::Stalls);
    let sent = assert_rush_passes(&victim, players.at(RATE));
    let served: u64 = service.take_counts().values().sum();
    let lost = 100.0 * (1.0 - served as f64 / sent as f64);
    println!("The service's socket lost {lost:.1}%");
    assert!((0.5..10.0).contains(&lost), "these are not ordinary losses");
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_bulk_transfer_and_rushes_of_connections_and_lookups_pass() {
    // Real sockets cannot reach the default threshold on a small machine.
    let mut victim = Victim::start(&format!("{ENFORCE}\nthreshold = '1000/s'"));
    let (start, listener) = (Instant::now(), TcpListener::bind("[::]:5201").unwrap());
    // A window beyond the veth's ring of 256 frames would overflow it, and lose clients' datagrams.
    setsockopt(&listener, RcvBuf, &(128 << 10)).unwrap();
    transfer(&victim.peer.namespace, &listener, victim.peer.address(1).into(), 100_000_000);
    for errand in [Errand::Download, Errand::Lookup, Errand::UdpRequest] {
        let mut rush = Clients::start(&victim.peer, &[errand; 3], Duration::ZERO);
        sleep(SECOND / 2);
        rush.stop();
        let tally = rush.tally(start);
        println!("{errand:?}: {tally:?}");
        assert_eq!(tally.failed, []);
    }
    let crowd = CrowdPlan::tcp(TCP_PORT).only_newcomers(3000).start(&victim.peer);
    let turnout = crowd.turnout(start..Instant::now() + 3 * SECOND / 2);
    println!("{turnout}");
    assert_undisturbed(&turnout);
    victim.clients.stop();
    assert_eq!(victim.clients.tally(start).failed, []);
    assert_no_attack(&victim.daemon);
}

#[needs(host_tools, idle_cpus)]
#[test]
fn the_late_segments_of_known_clients_get_no_rule_in_an_attack_but_a_known_bot_does() {
    let (victim, clients) = (victim(ENFORCE), real_addresses(Family::V4, 100));
    let server = SocketAddr::new(Packet::default().dst, TCP_PORT);
    victim.peer.namespace.inside(|| {
        clients.iter().for_each(|&client| drop(connect_from(client, server).unwrap()));
    });
    let late_segments = |clients| {
        Flood::from_sources(clients, |packet, _| Packet {
            proto: TCP,
            dport: TCP_PORT,
            flags: ACK,
            ..packet
        })
    };
    let (of_all, of_one) = (late_segments(&clients), late_segments(&clients[..1]));
    victim.during_waves(&[at_closed_ports().at(6000)], || {
        until_stopped(&victim, "the flood");
        victim.beside(of_all.at(200), || sleep(2 * SECOND));
        assert_eq!(measures(&victim.attacks()), ["unwanted"]);
        victim.beside(of_one.at(600), || {
            let rule = format!("src {} ", clients[0]);
            xdpd_lab::eventually("the bot has a rule", || {
                victim.daemon.ctl("rule list").stdout.contains(&rule)
            });
        });
    });
}
