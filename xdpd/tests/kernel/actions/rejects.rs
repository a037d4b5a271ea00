//! The action `reject`.

use std::io::ErrorKind::ConnectionRefused;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Instant;

use xdpd_lab::Program;
use xdpd_lab::frame::{ICMP, ICMPV6, Packet, TCP};

use crate::connections::network::with_timeout;
use crate::support::testbed::{MODES, TIMEOUT, Testbed};

const RULE: &str = "[[rules]]\nname = 'no'\nsrc = ['0.0.0.0/0', '::/0']\naction = 'reject'";

#[test]
fn clients_are_refused_at_once() {
    for (mode, policy) in MODES.into_iter().zip([RULE, "default = 'reject'"]) {
        let bed = Testbed::new(1, &format!("[interfaces.eth0]\nmode = '{mode}'\n{policy}"));
        let (peer, _open) =
            (&bed.peers[0], (TcpListener::bind("[::]:80"), UdpSocket::bind("[::]:80")));
        peer.enable_ipv6();
        for address in [IpAddr::from(peer.address(1)), peer.address6(1).into()] {
            peer.namespace.inside(|| {
                let to = SocketAddr::new(address, 80);
                assert_eq!(
                    TcpStream::connect_timeout(&to, TIMEOUT).unwrap_err().kind(),
                    ConnectionRefused
                );
                let socket = with_timeout(UdpSocket::bind("[::]:0").unwrap());
                socket.connect(to).unwrap();
                for size in [0, 33, 1400] {
                    socket.send(&vec![9; size]).unwrap();
                    assert_eq!(socket.recv(&mut [0; 8]).unwrap_err().kind(), ConnectionRefused);
                }
            });
        }
        bed.expect("dropped_packets_total reason=reject", 8);
        assert_eq!(bed.json("explain --proto tcp")["action"], "reject");
    }
}

#[test]
fn some_packets_never_get_an_answer_and_a_flood_gets_few() {
    let bed = Testbed::new(1, &format!("[interfaces.eth0]\n{RULE}"));
    let (program, udp) = (bed.program("eth0"), Packet::default());
    let v6 = udp.clone().from("2001:db8::2");
    for packet in [
        Packet { proto: TCP, flags: 0x04, ..udp.clone() },
        Packet { proto: ICMP, flags: 3, ..udp.clone() },
        Packet { proto: ICMPV6, flags: 1, ..v6.clone() },
        Packet { fragment: Some((5, false)), ..udp.clone() },
        Packet { fragment: Some((5, false)), ..v6.clone() },
        Packet { dst_mac: [0xFF; 6], ..udp.clone() },
        udp.clone().to("224.0.0.251", 5353),
        udp.clone().to("255.255.255.255", 67),
        udp.clone().from("0.0.0.0"),
        udp.clone().from("224.0.0.1"),
        v6.clone().to("ff02::fb", 5353),
    ] {
        assert_eq!(program.verdict(&packet.bytes()), Program::DROP, "{packet:?}");
    }
    let (start, frame) = (Instant::now(), udp.bytes());
    let answered = (0..20_000).filter(|_| program.verdict(&frame) == Program::TX).count() as u128;
    // The kernel's coarse clock may lag by a tick.
    assert!((100..=120 + start.elapsed().as_millis()).contains(&answered), "{answered}");
    bed.expect("dropped_packets_total reason=reject", 20_011);
}
