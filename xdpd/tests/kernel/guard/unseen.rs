//! Real traffic that has no socket and gets no answer, during a flood that looks much the same.

use std::net::UdpSocket;
use std::thread::sleep;

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use xdpd_lab::attack::Flood;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, eventually};

use super::{ENFORCE, SEARCH_TIME, SECOND, at_closed_ports, stops, until_stopped, victim};
use crate::connections::network::{sysctl, with_timeout};

const STRANGER: &str = "203.0.113.9";

#[needs(host_tools)]
#[test]
fn a_dhcp_reply_passes_a_drop_for_closed_ports() {
    let victim = victim(ENFORCE);
    stops(&victim, "UDP at closed ports", &at_closed_ports());
    let reply = Packet { sport: 67, ..victim.peer.udp(68).from(STRANGER) }.bytes();
    let program = victim.daemon.program("eth0");
    assert_eq!([(); 3].map(|()| program.verdict(&reply)), [Program::PASS; 3]);
}

#[needs(host_tools)]
#[test]
fn a_protocol_that_is_in_use_passes_a_flood_of_random_ones() {
    let victim = victim(ENFORCE);
    let (family, kind) = (AddressFamily::Inet, SockType::Raw);
    let _receiver = socket(family, kind, SockFlag::empty(), SockProtocol::Sctp).unwrap();
    let mirrored =
        Packet { proto: SockProtocol::Sctp as u8, ..victim.peer.udp(9).from(STRANGER) }.bytes();
    for _ in 0..100 {
        victim.peer.wire().send([&mirrored]);
        sleep(SECOND / 100);
    }
    stops(&victim, "random protocols", &Flood::named("Random protocols"));
    let program = victim.daemon.program("eth0");
    assert_eq!([(); 3].map(|()| program.verdict(&mirrored)), [Program::PASS; 3]);
}

#[needs(host_tools)]
#[test]
fn a_one_way_sender_reaches_a_port_that_is_redirected_in_the_middle_of_a_flood() {
    let victim = victim(ENFORCE);
    let syslog = with_timeout(UdpSocket::bind("0.0.0.0:1514").unwrap());
    victim.during(&at_closed_ports(), || {
        until_stopped(&victim, "UDP at closed ports");
        sysctl("ipv4/ip_forward", "1");
        victim.lab.load_nftables(
            "table ip nat { chain in { type nat hook prerouting priority dstnat; udp dport 514 redirect to :1514; }; }",
        );
        eventually("the drop is a challenge", || {
            victim.daemon.ctl("guard status").stdout.contains("challenge dst")
        });
        sleep(SEARCH_TIME);
        for number in 0..10 {
            let line = Packet { payload: vec![number], ..victim.peer.udp(514).from(STRANGER) };
            victim.peer.wire().send([line.bytes()]);
            sleep(SECOND / 5);
        }
    });
    let mut line = [0];
    let mut next = || syslog.recv(&mut line).map(|_| line[0]).unwrap();
    let first = next();
    assert!(first <= 1, "only its first try may be lost");
    (first + 1..10).for_each(|number| assert_eq!(next(), number));
}
