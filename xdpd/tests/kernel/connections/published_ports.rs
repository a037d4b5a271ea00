//! A port that DNAT forwards to a container behaves like a listener on the host.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};

use etherparse::TcpHeader;
use xdpd_lab::Program;

use super::idling::{LONG_PAUSE, idle_for};
use super::network::{DENY, Network, assert_delivers, sysctl};
use super::segments::Segment;
use crate::policy::examples::load;
use crate::support::testbed::TIMEOUT;

/// Forwards the host's port 22 to the container, and returns the container's listener.
fn publish(network: &Network) -> TcpListener {
    let rules = "table inet nat { chain published { type nat hook prerouting priority dstnat; \
        iifname eth0 tcp dport 22 dnat ip to 198.18.1.2:2222; \
        iifname eth0 tcp dport 22 dnat ip6 to [2001:db8:1::2]:2222; }; }\n";
    network.bed.lab.load_nftables(rules);
    network.container().inside(|| TcpListener::bind("[::]:2222")).unwrap()
}

fn host_addresses(network: &Network) -> [IpAddr; 2] {
    let router = &network.bed.peers[0];
    [router.address(1).into(), router.address6(1).into()]
}

/// Connects to the published port. Returns the client's and the container's socket.
fn connect(network: &Network, listener: &TcpListener, address: IpAddr) -> [TcpStream; 2] {
    let port = SocketAddr::new(address, 22);
    let client = network.server.namespace.inside(|| TcpStream::connect_timeout(&port, TIMEOUT));
    [client.unwrap(), listener.accept().unwrap().0]
}

fn log_in(network: &Network, listener: &TcpListener, address: IpAddr) {
    let [client, mut server] = connect(network, listener, address);
    assert_delivers(&client, &server);
    assert_delivers(&server, &client);
    drop(client);
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
}

/// Builds the SYN of a new login.
fn syn(network: &Network, dst: IpAddr) -> Segment {
    let router = &network.bed.peers[0];
    let src = network.server_addresses()[usize::from(dst.is_ipv6())];
    let mut tcp = TcpHeader::new(999, 22, 7, 9999);
    tcp.syn = true;
    Segment { src_mac: router.mac(2), dst_mac: router.mac(1), src, dst, tcp }
}

fn config_in_the_docs() -> &'static str {
    let (_, rest) = include_str!("../../../../docs/nftables.md").split_once("```toml\n").unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn the_ssh_limit_of_the_docs_charges_each_login_once() {
    // Docker has a listener of its own on each published port, unless that is switched off.
    for has_proxy in [false, true] {
        let network = Network::new("");
        // Slow the rate, so that the token bucket does not refill during the test.
        load(&network.bed, &config_in_the_docs().replace("3/min", "3/h"));
        let listener = publish(&network);
        let _proxy = has_proxy.then(|| TcpListener::bind("[::]:22").unwrap());
        for address in host_addresses(&network) {
            (0..5).for_each(|_| log_in(&network, &listener, address));
        }
        network.bed.expect("dropped_packets_total", 0);
        network.bed.wire().send(host_addresses(&network).map(|dst| syn(&network, dst).bytes()));
        network.bed.expect("dropped_packets_total reason=limit", 2);
    }
}

#[test]
fn only_the_login_beyond_the_limit_is_banned() {
    let network = Network::new(&format!(
        "{DENY}[[rules]]\nname = 'ssh'\nproto = 'tcp'\ndport = 22\naction = 'pass'
        limit = {{ rate = '6/10min', per = 'src', ban = '1h' }}"
    ));
    let listener = publish(&network);
    for address in host_addresses(&network) {
        (0..6).for_each(|_| log_in(&network, &listener, address));
    }
    network.bed.expect("dropped_packets_total", 0);
    network.bed.wire().send(host_addresses(&network).map(|dst| syn(&network, dst).bytes()));
    network.bed.expect("set_entries set=block", 2);
}

const SYNS_ONLY: &str = "[[rules]]\nname = 'ssh'\nproto = 'tcp'\ndport = 22\n\
    tcp_flags = 'syn,!ack'\naction = 'pass'\n";

#[test]
fn only_the_ack_that_completes_the_handshake_is_established() {
    let network = Network::new(&format!("{DENY}{SYNS_ONLY}"));
    let (_listener, wire) = (publish(&network), network.bed.wire().listening());
    let program = network.bed.program("eth0");
    // Disconnect the client, whose kernel would answer the unexpected SYN-ACK with a reset.
    network.bed.peers[0].namespace.run("ip link set eth5 down");
    for address in host_addresses(&network) {
        wire.send([syn(&network, address).bytes()]);
        let ack = Segment::receive(&wire, |sent| sent.tcp.syn && sent.src == address).reply();
        for (error, verdict) in [(1, Program::DROP), (1 << 20, Program::DROP), (0, Program::PASS)] {
            let mut ack = ack.clone();
            ack.tcp.acknowledgment_number = ack.tcp.acknowledgment_number.wrapping_add(error);
            assert_eq!(program.verdict(&ack.bytes()), verdict, "{address} {error}");
        }
    }
}

#[test]
fn a_client_may_stay_silent_after_its_handshake() {
    let network = Network::new(&format!("{DENY}{SYNS_ONLY}"));
    let listener = publish(&network);
    let connections = host_addresses(&network).map(|address| connect(&network, &listener, address));
    idle_for(LONG_PAUSE);
    connections.iter().for_each(|[client, server]| assert_delivers(client, server));
    network.bed.expect("dropped_packets_total", 0);
}

#[test]
fn the_proxys_cookie_never_answers_for_the_container() {
    let network = Network::new(&format!(
        "{DENY}[[rules]]\nname = 'ssh'\nproto = 'tcp'\ndport = 22\nsyncookies = true\naction = 'pass'"
    ));
    let (listener, _proxy) = (publish(&network), TcpListener::bind("[::]:22").unwrap());
    sysctl("ipv4/tcp_syncookies", "2");
    for address in host_addresses(&network).repeat(3) {
        log_in(&network, &listener, address);
    }
    network.bed.expect("syncookies_sent_total", 0);
}
