//! TCP clients that are 50 ms away, some of them behind strict firewalls.
//!
//! A SYN cookie from XDP cannot keep the window scale, which makes a long path slow. A SYN proof
//! keeps it, but a firewall drops a proof whose acknowledgment number looks invalid.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use xdpd_lab::{Peer, Web, kernel_counter, run};

use super::harness::clients::{connect_from, http_get, mbit_per_second};
use super::harness::delay_line::DelayLine;
use super::harness::flood::{Flood, linux_syn};
use super::harness::site::{Guard, HOST, OFF_THEN_ON, Site};
use crate::connections::network::{assert_delivers, sysctl};

const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::from_octets(HOST), 80);
const ROUND_TRIP: Duration = Duration::from_millis(50);
const FILE_BYTES: usize = 6_000_000;

const CLIENT_FIREWALL: &str = "table ip strict {
    chain incoming { type filter hook input priority filter; policy drop;
        ct state established,related accept; counter; }
    chain outgoing { type filter hook output priority filter;
        ct state invalid counter drop; }
}\n";
const STRICT_NAT: &str = "table ip strict {
    chain passing { type filter hook forward priority filter;
        iifname eth8 ct state invalid counter drop; }
    chain incoming { type filter hook input priority filter;
        ct state invalid counter drop; }
    chain outgoing { type nat hook postrouting priority srcnat; iifname eth8 masquerade; }
}\n";

/// Three clients beyond a delay line. The host sees a different address for each.
struct FarClients {
    clients: [(&'static str, Peer); 3],
    line: DelayLine,
}

impl FarClients {
    fn new(site: &Site) -> Self {
        let line = DelayLine::new(&site.lab, site.internet(), 5, ROUND_TRIP);
        site.internet().run("ip route add 198.18.6.0/23 via 198.18.5.2");
        let router = &line.far.namespace;
        let clients = [("no firewall", 6), ("its own firewall", 7), ("a strict NAT", 8)]
            .map(|(name, number)| (name, site.machine_behind(router, number)));
        router.inside(|| {
            sysctl("ipv4/ip_forward", "1");
            run("ip route add default via 198.18.5.1");
            site.lab.load_nftables(STRICT_NAT);
        });
        clients[1].1.namespace.inside(|| site.lab.load_nftables(CLIENT_FIREWALL));
        Self { clients, line }
    }

    #[track_caller]
    fn assert_firewalls_dropped_nothing(&self) {
        for firewall in [&self.clients[1].1, &self.line.far] {
            let rules = firewall.namespace.run("nft list table ip strict");
            assert_eq!(rules.matches("counter packets 0 ").count(), 2, "{rules}");
        }
    }
}

fn connect(name: &str, client: &Peer) -> TcpStream {
    let start = Instant::now();
    let stream = client.namespace.inside(|| connect_from(client.address(2).into(), SERVER.into()));
    let stream = stream.unwrap_or_else(|cause| panic!("the client with {name} failed: {cause}"));
    println!("The client with {name} connected in {:.0?}", start.elapsed());
    assert!(start.elapsed() >= ROUND_TRIP, "the path has no delay");
    stream
}

/// Downloads the file, and returns the rate in Mbit/s.
fn download(name: &str, client: &Peer) -> f64 {
    // With a fixed buffer, the window limits the rate and the CPU does not. The window is still
    // several times what fits without a scale.
    client.namespace.inside(|| sysctl("ipv4/tcp_rmem", "4096 524288 524288"));
    let (stream, start) = (connect(name, client), Instant::now());
    assert_eq!(http_get(stream, "file").unwrap().len(), FILE_BYTES);
    let rate = mbit_per_second(FILE_BYTES as u64, start.elapsed());
    println!("The client with {name} got {rate:.1} Mbit/s");
    rate
}

fn rates_in_a_syn_flood(guard: Guard) -> [f64; 3] {
    let site = Site::start(guard, "");
    // BBR's rate varies too much from one short download to the next.
    sysctl("ipv4/tcp_congestion_control", "reno");
    let nginx = Web::start(&site.lab, "");
    if guard == Guard::Off {
        // Always use a cookie. Otherwise a client may find a free place in the SYN queue.
        sysctl("ipv4/tcp_syncookies", "2");
    }
    nginx.publish("file", vec![7; FILE_BYTES]);
    let far = FarClients::new(&site);
    let downloads = || far.clients.each_ref().map(|(name, client)| download(name, client));
    let (flood, rates) = Flood::during(&site, |source| linux_syn(source, SERVER), downloads);
    flood.assert_stopped_only_by(guard);
    match guard {
        Guard::Off => assert_eq!(kernel_counter("TcpExtSyncookiesRecv"), 3),
        Guard::Enforce => site.assert_attack("198.18.0.1", "forged"),
    }
    rates
}

#[needs(host_tools, idle_cpus)]
#[test]
fn a_connection_made_in_a_syn_flood_is_as_fast_as_with_the_kernels_cookie() {
    let [with_kernel, with_guard] = OFF_THEN_ON.map(rates_in_a_syn_flood);
    let unscaled = mbit_per_second(u16::MAX.into(), ROUND_TRIP);
    for (kernel, guard) in with_kernel.into_iter().zip(with_guard) {
        assert!(kernel > 2.0 * unscaled, "{kernel:.1} Mbit/s is too slow to show a lost scale");
        assert!(guard >= 0.9 * kernel, "{with_guard:.1?} Mbit/s against {with_kernel:.1?}");
    }
}

/// What conntrack accepts depends on the kernel's version.
#[also_on(linux_6_1)]
#[test]
fn the_syn_proof_passes_strict_firewalls() {
    const RULE: &str = "[[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 80\naction = 'challenge'";
    for (rule, resets) in [("", 0), (RULE, 1)] {
        let site = Site::start(Guard::Enforce, rule);
        // Without cookies, the challenge has to be a SYN proof.
        sysctl("ipv4/tcp_syncookies", "0");
        let (listener, far) = (TcpListener::bind(SERVER).unwrap(), FarClients::new(&site));
        let connections = far.clients.each_ref().map(|(name, client)| {
            let (near, accepted) = (connect(name, client), listener.accept().unwrap().0);
            assert_delivers(&near, &accepted);
            assert_delivers(&accepted, &near);
            // A client that never saw the proof also gets in, by its second try. Only its reset
            // shows that the proof reached it.
            let sent = client.namespace.inside(|| kernel_counter("TcpOutRsts"));
            assert_eq!(sent.min(1), resets, "the client with {name} sent {sent} resets");
            (near, accepted)
        });
        far.assert_firewalls_dropped_nothing();
        drop(connections);
    }
}
