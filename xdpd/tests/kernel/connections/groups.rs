//! Multicast and broadcast datagrams are `listening` on a host that forwards, too.

use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use nix::net::if_::if_nametoindex;
use xdpd_lab::frame::Packet;

use super::network::{DENY, Network, with_timeout};

#[test]
fn a_router_receives_multicast_and_broadcast_for_its_own_sockets() {
    // This host forwards, and has default routes that the groups' addresses match.
    let network = Network::new(&DENY.replace("'related'", "'related', 'listening'"));
    let (bed, router) = (&network.bed, &network.bed.peers[0]);
    let ipv4 = with_timeout(UdpSocket::bind("0.0.0.0:5000").unwrap());
    let ipv6 = with_timeout(UdpSocket::bind("[::]:5006").unwrap());
    ipv4.join_multicast_v4(&Ipv4Addr::new(239, 1, 2, 3), &router.address(1)).unwrap();
    ipv4.join_multicast_v4(&Ipv4Addr::new(224, 0, 0, 251), &router.address(1)).unwrap();
    for group in ["ff02::fb", "ff0e::fb"] {
        let group: Ipv6Addr = group.parse().unwrap();
        ipv6.join_multicast_v6(&group, if_nametoindex("eth0").unwrap()).unwrap();
    }
    let from_ipv6 = router.udp(0).from("2001:db8::2");
    let datagrams = [
        (&ipv4, router.udp(0).to("239.1.2.3", 5000), [1, 0, 0x5E, 1, 2, 3]),
        (&ipv4, router.udp(0).to("224.0.0.251", 5000), [1, 0, 0x5E, 0, 0, 251]),
        (&ipv4, router.udp(0).to("255.255.255.255", 5000), [0xFF; 6]),
        (&ipv4, router.udp(0).from("0.0.0.0").to("255.255.255.255", 5000), [0xFF; 6]),
        (&ipv4, router.udp(0).to("198.18.0.255", 5000), [0xFF; 6]),
        (&ipv6, from_ipv6.clone().to("ff02::fb", 5006), [0x33, 0x33, 0, 0, 0, 0xFB]),
        (&ipv6, from_ipv6.to("ff0e::fb", 5006), [0x33, 0x33, 0, 0, 0, 0xFB]),
    ];
    for (socket, datagram, dst_mac) in &datagrams {
        let datagram = Packet { dst_mac: *dst_mac, ..datagram.clone() };
        assert!(bed.passes(&datagram), "{datagram:?}");
        bed.send(&datagram, 1);
        assert_eq!(socket.recv_from(&mut [0; 64]).unwrap().1.ip(), datagram.src);
        assert!(!bed.passes(&Packet { dport: 5001, ..datagram }));
    }
    // The addresses just above multicast are routed like any others.
    assert!(!bed.passes(&router.udp(0).to("240.0.0.1", 5000)));
}
