//! nginx in a container, whose port the host publishes with DNAT as Docker does.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::time::Duration;

use xdpd_lab::{Namespace, Peer, Web, kernel_counter};

use super::harness::clients::{client_address, connect_from, crowd, http_get};
use super::harness::flood::{self, Flood, datagram, linux_syn};
use super::harness::site::{Guard, HOST, LOW_THRESHOLD, OFF_THEN_ON, Site};
use crate::connections::network::sysctl;

const PUBLISHED: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::from_octets(HOST), 8080);
const PAGE: [u8; 2000] = [b'x'; 2000];
const NAT: &str = "table ip docker {
    chain published { type nat hook prerouting priority dstnat;
        ip daddr 198.18.0.1 tcp dport 8080 dnat to 198.18.1.2:80; }
    chain outgoing { type nat hook postrouting priority srcnat;
        ip saddr 198.18.1.0/24 oifname eth0 masquerade; }
}\n";

/// Starts the container, and lets it serve a few Linux clients.
fn start_container(site: &Site) -> (Web, Peer) {
    let container = site.machine_behind(&Namespace::current(), 1);
    sysctl("ipv4/ip_forward", "1");
    site.lab.load_nftables(NAT);
    let nginx = container.namespace.inside(|| Web::start(&site.lab, ""));
    nginx.publish("page", PAGE);
    assert_eq!(count_served(site, 0..20, Duration::from_secs(1)), 20);
    (nginx, container)
}

/// Has each client fetch the page once, and returns how many got it.
fn count_served(site: &Site, clients: Range<usize>, duration: Duration) -> usize {
    let visit = |number| {
        let stream = connect_from(client_address(number), PUBLISHED.into());
        stream.and_then(|stream| http_get(stream, "page")).is_ok_and(|page| page == PAGE)
    };
    let visits = site.internet().inside(|| crowd(clients, duration, visit));
    let served = visits.iter().filter(|is_served| **is_served).count();
    println!("{:?}: {served} of {} new clients were served", site.guard, visits.len());
    served
}

/// Sends 2,000 new clients that look like Windows, and checks that each is served at its first SYN.
/// They open 1,000 connections a second, so only a lowered threshold makes the guard look at them.
fn assert_windows_crowd_is_served(site: &Site) {
    site.internet().inside(|| {
        sysctl("ipv4/ip_default_ttl", "128");
        sysctl("ipv4/tcp_timestamps", "0");
    });
    assert_eq!(count_served(site, 1000..3000, Duration::from_secs(2)), 2000);
    let repeated = site.internet().inside(|| kernel_counter("TcpExtTCPSynRetrans"));
    assert_eq!(repeated, 0, "clients had to repeat their SYNs");
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_crowd_of_a_new_kind_of_client_is_no_attack() {
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, LOW_THRESHOLD);
        let _container = start_container(&site);
        assert_windows_crowd_is_served(&site);
        site.assert_untouched();
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_flood_at_closed_ports_costs_the_container_nothing() {
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, LOW_THRESHOLD);
        let _container = start_container(&site);
        let junk = |source| {
            let payload = (0..fastrand::u8(20..)).map(|_| fastrand::u8(..)).collect();
            datagram(source, fastrand::u16(10_000..30_000), payload)
        };
        let (flood, ()) = Flood::during(&site, junk, || assert_windows_crowd_is_served(&site));
        flood.assert_stopped_only_by(guard);
        if guard == Guard::Enforce {
            site.assert_attack("198.18.0.1", "refused");
        }
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn forged_syns_at_the_published_port_do_not_fill_conntrack() {
    const CLIENTS: usize = 200;
    for guard in OFF_THEN_ON {
        let site = Site::start(guard, "");
        let _container = start_container(&site);
        let (flood, served) = Flood::during(
            &site,
            |source| linux_syn(source, PUBLISHED),
            || count_served(&site, 1000..1000 + CLIENTS, Duration::from_secs(2)),
        );
        let count = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap();
        let entries: u64 = count.trim().parse().unwrap();
        println!("{guard:?}: conntrack has {entries} entries");
        flood.assert_stopped_only_by(guard);
        // The first second of the flood may pass, and 1% of the rest.
        let allowed = flood::rate() + flood.sent / 100 + CLIENTS as u64;
        assert_eq!(entries <= allowed, guard == Guard::Enforce, "{allowed} entries are allowed");
        if guard == Guard::Enforce {
            assert!(served >= CLIENTS * 99 / 100);
            site.assert_attack("198.18.0.1", "forged");
        }
    }
}

#[needs(host_tools, idle_cpus)]
#[test]
fn syncookies_protects_the_published_port_without_the_guard() {
    const RULE: &str = "[[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 8080\nsyncookies = true\naction = 'pass'\n";
    let site = Site::start(Guard::Off, RULE);
    let _container = start_container(&site);
    let (flood, served) = Flood::during(
        &site,
        |source| linux_syn(source, PUBLISHED),
        || count_served(&site, 1000..1200, Duration::from_secs(2)),
    );
    assert!(flood.arrived * 100 <= flood.sent, "{flood:?}");
    assert_eq!(served, 200);
}
