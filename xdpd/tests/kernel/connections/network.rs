//! A host with a container behind it, and a server beyond a router on a path with a small MTU.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockProtocol, SockType, sockopt};
use xdpd_lab::{Namespace, Peer, run};

use crate::support::testbed::{TIMEOUT, Testbed, transfer};

pub const DENY: &str = "[interfaces.eth0]\ndefault = 'drop'
    [[rules]]\nname = 'replies'\nstate = ['established', 'related']\naction = 'pass'\n";

pub struct Network {
    pub bed: Testbed,
    pub host: Namespace,
    pub server: Peer,
}

pub fn sysctl(path: &str, value: &str) {
    fs::write(format!("/proc/sys/net/{path}"), value).unwrap();
}

fn route_through(peer: &Peer, host: u8, to: [&str; 2]) {
    run(&format!("ip route add {} via {}", to[0], peer.address(host)));
    run(&format!("ip -6 route add {} via {}", to[1], peer.address6(host)));
}

fn set_sysctls(forwards: &str) {
    sysctl("ipv4/ip_forward", forwards);
    sysctl("ipv6/conf/all/forwarding", forwards);
    sysctl("ipv4/icmp_ratelimit", "0");
    sysctl("ipv6/icmp/ratelimit", "0");
    sysctl("ipv4/ping_group_range", "0 0");
}

impl Network {
    pub fn new(config: &str) -> Self {
        let bed = Testbed::confined(2, config);
        let [router, container] = &bed.peers[..] else { unreachable!() };
        bed.peers.iter().for_each(Peer::enable_ipv6);
        set_sysctls("1");
        route_through(router, 2, ["default"; 2]);
        container
            .namespace
            .inside(|| (set_sysctls("0"), route_through(container, 1, ["default"; 2])));
        let server = router.namespace.inside(|| {
            let server = bed.lab.peer(5);
            server.enable_ipv6();
            set_sysctls("1");
            route_through(router, 1, ["198.18.1.0/24", "2001:db8:1::/64"]);
            run(&format!("ip route add {} dev eth5 mtu lock 1280", server.address(2)));
            run(&format!("ip -6 route add {} dev eth5 mtu lock 1280", server.address6(2)));
            server
        });
        server.namespace.inside(|| (set_sysctls("0"), route_through(&server, 1, ["default"; 2])));
        Self { bed, host: Namespace::current(), server }
    }

    pub fn container(&self) -> &Namespace {
        &self.bed.peers[1].namespace
    }

    pub fn server_addresses(&self) -> [IpAddr; 2] {
        [self.server.address(2).into(), self.server.address6(2).into()]
    }

    /// Checks ping, traceroute, UDP and TCP from `client` to the server, over IPv4 and IPv6.
    pub fn check_that_all_works_from(&self, client: &Namespace) {
        for address in self.server_addresses() {
            client.inside(|| ping(address));
            client.inside(|| trace_route(address));
            for is_connected in [true, false] {
                let exchange = self.exchange(client, address, is_connected);
                // The larger answer arrives in fragments.
                [100, 4000].into_iter().for_each(|size| exchange.answer(size));
            }
            // The transfer completes only if path MTU discovery works.
            let listener =
                self.server.namespace.inside(|| TcpListener::bind((address, 0))).unwrap();
            transfer(client, &listener, address, 200_000);
        }
    }

    /// Sends a UDP request from `client`, and returns once the server has received it.
    pub fn exchange(&self, client: &Namespace, address: IpAddr, is_connected: bool) -> Exchange {
        let server =
            self.server.namespace.inside(|| with_timeout(UdpSocket::bind((address, 0)).unwrap()));
        let (client, to) = (client.inside(|| udp_for(address)), server.local_addr().unwrap());
        if is_connected {
            client.connect(to).unwrap();
        }
        client.send_to(b"question", to).unwrap();
        Exchange { from: server.recv_from(&mut [0; 8]).unwrap().1, client, server }
    }

    /// Opens a TCP connection to the server. Returns the client's and the server's socket.
    pub fn connection(&self, client: &Namespace, address: IpAddr) -> [TcpStream; 2] {
        let listener = self.server.namespace.inside(|| TcpListener::bind((address, 0))).unwrap();
        let to = listener.local_addr().unwrap();
        let near = client.inside(|| TcpStream::connect_timeout(&to, TIMEOUT)).unwrap();
        [near, listener.accept().unwrap().0]
    }
}

pub struct Exchange {
    client: UdpSocket,
    server: UdpSocket,
    /// The client's address as the server sees it, after any NAT.
    pub from: SocketAddr,
}

impl Exchange {
    pub fn send(&self, size: usize) {
        self.server.send_to(&vec![7; size], self.from).unwrap();
    }

    #[track_caller]
    pub fn answer(&self, size: usize) {
        self.send(size);
        assert_eq!(
            self.client.recv(&mut [0; 9000]).map_err(|cause| cause.kind()),
            Ok(size),
            "{}",
            self.from
        );
    }
}

#[track_caller]
pub fn assert_delivers(mut from: &TcpStream, mut to: &TcpStream) {
    from.write_all(b"hello").unwrap();
    to.set_read_timeout(Some(TIMEOUT)).unwrap();
    to.read_exact(&mut [0; 5]).unwrap();
}

pub fn with_timeout(socket: UdpSocket) -> UdpSocket {
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

fn udp_for(address: IpAddr) -> UdpSocket {
    with_timeout(UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).unwrap())
}

fn ping(address: IpAddr) {
    let (family, proto, request) = match address {
        IpAddr::V4(_) => (AddressFamily::Inet, SockProtocol::Icmp, 8),
        IpAddr::V6(_) => (AddressFamily::Inet6, SockProtocol::IcmpV6, 128),
    };
    let socket = socket::socket(family, SockType::Datagram, SockFlag::empty(), proto).unwrap();
    let socket = with_timeout(socket.into());
    socket.send_to(&[request, 0, 0, 0, 0, 0, 0, 1], (address, 0)).unwrap();
    assert_eq!(socket.recv_from(&mut [0; 64]).expect("no answer to a ping").1.ip(), address);
}

/// Checks that each router on the path answers with an ICMP error, and then the server.
fn trace_route(address: IpAddr) {
    let answer = |hops: u8| {
        let socket = udp_for(address);
        if address.is_ipv4() {
            socket::setsockopt(&socket, sockopt::Ipv4RecvErr, &true).unwrap();
            socket.set_ttl(hops.into()).unwrap();
        } else {
            socket::setsockopt(&socket, sockopt::Ipv6RecvErr, &true).unwrap();
            socket::setsockopt(&socket, sockopt::Ipv6Ttl, &hops.into()).unwrap();
        }
        socket.send_to(b"probe", (address, 33434)).unwrap();
        socket.recv(&mut [0; 8]).unwrap_err().kind()
    };
    let last = (1..4).map(answer).position(|kind| kind != ErrorKind::HostUnreachable);
    assert!(matches!(last, Some(1 | 2)), "{last:?}");
    assert_eq!(answer(9), ErrorKind::ConnectionRefused);
}
