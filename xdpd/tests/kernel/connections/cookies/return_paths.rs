//! A SYN-ACK from XDP has the same MSS and next hop as the kernel's would have.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, TcpListener};

use etherparse::{TcpHeader, TcpOptionElement};
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use xdpd_lab::{Peer, Wire, eventually, kernel_counter, run};

use super::{WEB, connect_by_cookie};
use crate::connections::network::sysctl;
use crate::connections::segments::Segment;
use crate::support::testbed::Testbed;

const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 7, 7];
const OTHER_GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 8, 8];

struct Family {
    gateway: &'static str,
    other_gateway: &'static str,
    /// The peer, whose MAC address the SYNs come from.
    balancer: &'static str,
    /// Two clients behind the default route.
    clients: [&'static str; 2],
    /// A prefix for a route of its own, and a client in it.
    branch: [&'static str; 2],
    /// The size of the IP and TCP headers.
    headers: u16,
}

const FAMILIES: [Family; 2] = [
    Family {
        gateway: "198.18.0.7",
        other_gateway: "198.18.0.8",
        balancer: "198.18.0.2",
        clients: ["100.64.0.1", "192.0.2.1"],
        branch: ["203.0.113.0/24", "203.0.113.9"],
        headers: 40,
    },
    Family {
        gateway: "2001:db8::7",
        other_gateway: "2001:db8::8",
        balancer: "2001:db8::2",
        clients: ["3fff:1::1", "3fff:2::1"],
        branch: ["2001:db8:b::/48", "2001:db8:b::9"],
        headers: 60,
    },
];

#[derive(Debug, PartialEq)]
struct Answer {
    next_hop: [u8; 6],
    mss: u16,
}

/// A listener that always sends cookies. The peer acts as a load balancer: SYNs come from it, but
/// the routes back to the clients use other gateways.
struct Server {
    bed: Testbed,
    listener: TcpListener,
    wire: Wire,
    /// The MAC address that the SYNs come from.
    sender: [u8; 6],
    last_port: Cell<u16>,
}

impl Server {
    fn start() -> Self {
        let bed = Testbed::confined(2, &format!("[interfaces.eth0]\n{WEB}"));
        bed.peers.iter().for_each(Peer::enable_ipv6);
        for Family { gateway, other_gateway, .. } in FAMILIES {
            run(&format!("ip neigh add {gateway} lladdr 02:00:00:00:07:07 dev eth0"));
            run(&format!("ip neigh add {other_gateway} lladdr 02:00:00:00:08:08 dev eth0"));
            run(&format!("ip route add default via {gateway}"));
        }
        sysctl("ipv4/tcp_syncookies", "2");
        let (listener, wire) = (TcpListener::bind("[::]:80").unwrap(), bed.wire().listening());
        Self { sender: bed.peers[0].mac(2), bed, listener, wire, last_port: Cell::new(1024) }
    }

    /// Sends a SYN from `client`. Returns the SYN-ACK that appears on `wire`, and whether XDP sent
    /// it.
    fn ask_on(&self, wire: &Wire, client: &str) -> (Answer, bool) {
        let (peer, src) = (&self.bed.peers[0], client.parse::<IpAddr>().unwrap());
        let dst = if src.is_ipv4() { peer.address(1).into() } else { peer.address6(1).into() };
        let port = self.last_port.replace(self.last_port.get() + 1);
        let mut tcp = TcpHeader::new(port, 80, 7, 9999);
        tcp.syn = true;
        tcp.set_options(&[TcpOptionElement::MaximumSegmentSize(1460)]).unwrap();
        let syn = Segment { src_mac: self.sender, dst_mac: peer.mac(1), src, dst, tcp };
        let kernels_own = kernel_counter("TcpExtSyncookiesSent");
        self.wire.send([syn.bytes()]);
        let syn_ack = Segment::receive(wire, |sent| sent.destination() == (src, port).into());
        let Some(Ok(TcpOptionElement::MaximumSegmentSize(mss))) =
            syn_ack.tcp.options_iterator().next()
        else {
            panic!("no MSS in {syn_ack:?}")
        };
        let is_from_xdp = kernel_counter("TcpExtSyncookiesSent") == kernels_own;
        (Answer { next_hop: syn_ack.dst_mac, mss }, is_from_xdp)
    }

    /// Sends SYNs until XDP answers one. Every answer, the kernel's included, must be `expected`.
    #[track_caller]
    fn always_answers(&self, client: &str, expected: &Answer) {
        eventually("XDP answers", || {
            let (answer, is_from_xdp) = self.ask_on(&self.wire, client);
            assert_eq!(answer, *expected, "to {client}; from XDP: {is_from_xdp}");
            is_from_xdp
        });
    }

    /// Sends SYNs until XDP answers with `expected`. A change to the host takes up to a second to
    /// show.
    #[track_caller]
    fn eventually_answers(&self, client: &str, expected: &Answer) {
        eventually(&format!("XDP answers {client} with {expected:?}"), || {
            let (answer, is_from_xdp) = self.ask_on(&self.wire, client);
            is_from_xdp && answer == *expected
        });
    }

    /// Adds routes, and waits until the daemon has read them.
    fn add_routes(&self, lines: &str) {
        let number = self.last_port.get();
        let marker = format!("10.0.{}.{}", number >> 8, number & 0xFF);
        let batch = format!("{lines}route add {marker} via 198.18.0.8 advmss 999\n");
        run(&format!("ip -batch {}", self.bed.lab.write("routes", batch).display()));
        let expected = Answer { next_hop: OTHER_GATEWAY_MAC, mss: 999 };
        self.eventually_answers(&marker, &expected);
        // Until the daemon has read the marker route, that route's low MSS is used for the default
        // route too.
        self.eventually_answers(FAMILIES[0].clients[0], &by_gateway(1460));
    }
}

fn by_gateway(mss: u16) -> Answer {
    Answer { next_hop: GATEWAY_MAC, mss }
}

#[test]
fn the_mss_follows_the_route_the_listener_and_the_firewall() {
    let server = Server::start();
    for Family { gateway, clients: [client, _], headers, .. } in FAMILIES {
        server.always_answers(client, &by_gateway(1500 - headers));
        run(&format!("ip route replace default via {gateway} mtu 1400"));
        server.eventually_answers(client, &by_gateway(1400 - headers));
        run(&format!("ip route replace default via {gateway} advmss 1300"));
        server.eventually_answers(client, &by_gateway(1300));
    }
    let clients = FAMILIES.map(|family| family.clients[0]);
    setsockopt(&server.listener, sockopt::TcpMaxSeg, &1280).unwrap();
    clients.iter().for_each(|client| server.eventually_answers(client, &by_gateway(1280)));
    clamp(&server, "output", 1240);
    clients.iter().for_each(|client| server.eventually_answers(client, &by_gateway(1240)));
}

fn clamp(server: &Server, hook: &str, mss: u16) {
    let rules = format!(
        "table inet clamp {{ chain {hook}_clamp {{ type filter hook {hook} priority mangle; \
         tcp flags & syn == syn tcp option maxseg size set {mss}; }}; }}\n"
    );
    server.bed.lab.load_nftables(&rules);
}

#[test]
fn a_clamp_also_bounds_the_segments_that_the_host_sends() {
    let server = Server::start();
    clamp(&server, "input", 1360);
    clamp(&server, "output", 1360);
    let peer = &server.bed.peers[0];
    for address in [peer.address(1).into(), peer.address6(1).into()] {
        for end in connect_by_cookie(&peer.namespace, &server.listener, address) {
            let mss = getsockopt(&end, sockopt::TcpMaxSeg).unwrap();
            assert!((1200..=1360).contains(&mss), "{address}: {mss}");
        }
    }
}

#[test]
fn a_small_mtu_costs_a_cookie_no_more_than_it_costs_the_kernels() {
    let server = Server::start();
    run("ip link set eth0 mtu 1280");
    let peer = &server.bed.peers[0];
    for end in connect_by_cookie(&peer.namespace, &server.listener, peer.address(1).into()) {
        let mss = getsockopt(&end, sockopt::TcpMaxSeg).unwrap();
        assert!((1228..=1240).contains(&mss), "{mss}");
    }
}

#[test]
fn one_clients_tiny_mss_is_not_passed_on_to_the_others() {
    let server = Server::start();
    let [client, narrow] = FAMILIES[0].clients;
    let rules = format!(
        "table ip clamp {{ chain out {{ type filter hook output priority mangle; \
         ip daddr {narrow} tcp flags & syn == syn tcp option maxseg size set 500; }}; }}\n"
    );
    server.bed.lab.load_nftables(&rules);
    server.eventually_answers(narrow, &by_gateway(500));
    server.eventually_answers(client, &by_gateway(1200));
}

#[test]
fn where_marks_choose_the_gateway_each_gets_the_cookies_for_its_own_syns() {
    let mut server = Server::start();
    let rules = "table inet back { \
        chain in { type filter hook prerouting priority mangle; \
            ether saddr 02:00:00:00:08:08 meta mark set 2; }; }\n";
    server.bed.lab.load_nftables(rules);
    sysctl("ipv4/tcp_fwmark_accept", "1");
    run("ip route add default via 198.18.0.8 table 2");
    run("ip rule add fwmark 2 table 2");
    let client = FAMILIES[0].clients[0];
    eventually("the daemon has read the rule", || {
        (0..3).all(|_| !server.ask_on(&server.wire, client).1)
    });
    for next_hop in [GATEWAY_MAC, OTHER_GATEWAY_MAC].repeat(3) {
        server.sender = next_hop;
        server.always_answers(client, &Answer { next_hop, mss: 1460 });
    }
}

#[test]
fn a_vpns_wide_routes_in_another_table_leave_cookies_on() {
    let server = Server::start();
    server.add_routes("route add 0.0.0.0/1 dev eth1 table 77\n");
    let mut clients = (1..=254).cycle().map(|host| format!("100.64.1.{host}"));
    eventually("a new client gets a cookie", || {
        server.ask_on(&server.wire, &clients.next().unwrap()).1
    });
    assert!(clients.take(20).filter(|client| server.ask_on(&server.wire, client).1).count() >= 10);
}

#[test]
fn what_one_route_shows_is_not_used_for_another() {
    let server = Server::start();
    for Family { other_gateway, clients, branch: [prefix, in_branch], headers, .. } in FAMILIES {
        server.add_routes(&format!("route add {prefix} via {other_gateway} advmss 1220\n"));
        let branch = Answer { next_hop: OTHER_GATEWAY_MAC, mss: 1220 };
        for _ in 0..3 {
            server.always_answers(clients[0], &by_gateway(1500 - headers));
            server.always_answers(in_branch, &branch);
        }
    }
}

#[test]
fn a_routing_rule_sets_its_destinations_apart() {
    let server = Server::start();
    for Family { other_gateway, clients, branch: [prefix, in_branch], headers, .. } in FAMILIES {
        let version = if prefix.contains(':') { 6 } else { 4 };
        run(&format!("ip -{version} rule add to {prefix} table 7"));
        server.add_routes(&format!("route add default via {other_gateway} table 7\n"));
        let mss = 1500 - headers;
        server.always_answers(clients[0], &by_gateway(mss));
        server.always_answers(in_branch, &Answer { next_hop: OTHER_GATEWAY_MAC, mss });
    }
}

#[test]
fn cookies_go_to_the_gateway_while_the_balancer_gets_its_own() {
    let server = Server::start();
    for Family { balancer, clients, headers, .. } in FAMILIES {
        let mss = 1500 - headers;
        for client in clients.repeat(2) {
            // The balancer's health checks come from its own address.
            server.always_answers(balancer, &Answer { next_hop: server.bed.peers[0].mac(2), mss });
            server.always_answers(client, &by_gateway(mss));
        }
    }
}

#[test]
fn the_kernel_gets_the_syns_whose_answers_leave_by_another_interface() {
    let server = Server::start();
    let (other, other_wire) = (&server.bed.peers[1], server.bed.peers[1].wire().listening());
    let gateways: [IpAddr; 2] = [other.address(2).into(), other.address6(2).into()];
    for (family, gateway) in FAMILIES.iter().zip(gateways) {
        let Family { clients, branch: [prefix, in_branch], headers, .. } = family;
        server.add_routes(&format!("route add {prefix} via {gateway}\n"));
        for _ in 0..3 {
            let mss = 1500 - headers;
            server.always_answers(clients[0], &by_gateway(mss));
            let expected = (Answer { next_hop: other.mac(2), mss }, false);
            assert_eq!(server.ask_on(&other_wire, in_branch), expected);
        }
    }
}

#[test]
fn with_thousands_of_routes_only_a_gateways_syns_get_cookies() {
    let mut server = Server::start();
    let address = |number: u32| Ipv4Addr::from(11 << 24 | number << 8);
    let route = |number| format!("route add {}/24 via 198.18.0.8\n", address(number));
    let batch = server.bed.lab.write("routes", (0..2000).map(route).collect::<String>());
    run(&format!("ip -batch {}", batch.display()));
    let (client, by_other_gateway) =
        (FAMILIES[0].clients[0], Answer { next_hop: OTHER_GATEWAY_MAC, mss: 1460 });
    // Until the daemon has read the routes, the balancer's SYNs get cookies too.
    eventually("the daemon has read the routes", || {
        (0..3).all(|_| !server.ask_on(&server.wire, client).1)
    });
    // A route's first client gets a cookie only once the daemon has put all these routes into one
    // class.
    server.sender = OTHER_GATEWAY_MAC;
    let mut numbers = (0..2000).cycle();
    eventually("a new route's client gets a cookie", || {
        let newcomer = address(numbers.next().unwrap()).to_string();
        let (answer, is_from_xdp) = server.ask_on(&server.wire, &newcomer);
        is_from_xdp && answer == by_other_gateway
    });
    server.sender = server.bed.peers[0].mac(2);
    for _ in 0..3 {
        assert_eq!(server.ask_on(&server.wire, client), (by_gateway(1460), false));
    }
}
