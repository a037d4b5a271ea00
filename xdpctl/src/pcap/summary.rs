//! Sums up a frame in a few words: its protocol, addresses and ports.

use std::net::SocketAddr;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use xdpd_policy::Mac;

pub fn summarize(frame: &[u8]) -> String {
    let Ok(packet) = LaxSlicedPacket::from_ethernet(frame) else {
        return format!("{} bytes", frame.len());
    };
    let (src, dst, payload) = match &packet.net {
        Some(LaxNetSlice::Ipv4(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        Some(LaxNetSlice::Arp(_)) => return format!("arp {}", macs(frame)),
        None => return format!("type 0x{:02x}{:02x} {}", frame[12], frame[13], macs(frame)),
    };
    let number = payload.ip_number;
    let proto = number.keyword_str().map_or(format!("proto {}", number.0), str::to_lowercase);
    let (sport, dport) = match &packet.transport {
        Some(TransportSlice::Tcp(header)) => (header.source_port(), header.destination_port()),
        Some(TransportSlice::Udp(header)) => (header.source_port(), header.destination_port()),
        _ if payload.fragmented => return format!("{proto} {src} > {dst} fragment"),
        _ => return format!("{proto} {src} > {dst}"),
    };
    format!("{proto} {} > {}", SocketAddr::new(src, sport), SocketAddr::new(dst, dport))
}

fn macs(frame: &[u8]) -> String {
    let macs = frame.as_chunks().0;
    format!("{} > {}", Mac(macs[1]), Mac(macs[0]))
}
