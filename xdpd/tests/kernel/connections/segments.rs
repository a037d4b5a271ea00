//! Builds and parses TCP segments, for tests that depend on sequence numbers and options.

use std::net::{IpAddr, SocketAddr};

use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice};
use xdpd_lab::Wire;

use crate::support::testbed::TIMEOUT;

#[derive(Clone, Debug)]
pub struct Segment {
    pub src_mac: [u8; 6],
    pub dst_mac: [u8; 6],
    pub src: IpAddr,
    pub dst: IpAddr,
    pub tcp: TcpHeader,
}

impl Segment {
    fn parse(frame: &[u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ethernet(frame).ok()?;
        let Some(TransportSlice::Tcp(tcp)) = sliced.transport else { return None };
        let (src, dst) = match sliced.net? {
            NetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Arp(_) => return None,
        };
        let (dst_mac, src_mac) = (*frame.first_chunk()?, *frame[6..].first_chunk()?);
        Some(Self { src_mac, dst_mac, src, dst, tcp: tcp.to_header() })
    }

    /// Returns the next segment on a listening wire for which `is_wanted` is true.
    #[track_caller]
    pub fn receive(wire: &Wire, is_wanted: impl Fn(&Self) -> bool) -> Self {
        let frames = std::iter::from_fn(|| wire.receive(TIMEOUT)).take(10_000);
        let mut segments = frames.filter_map(|frame| Self::parse(&frame));
        segments.find(is_wanted).expect("the segment did not come")
    }

    pub fn destination(&self) -> SocketAddr {
        SocketAddr::new(self.dst, self.tcp.destination_port)
    }

    /// Builds a bare ACK in the other direction, with the sequence numbers that this segment's
    /// sender expects.
    pub fn reply(&self) -> Self {
        let own = &self.tcp;
        let mut tcp =
            TcpHeader::new(own.destination_port, own.source_port, own.acknowledgment_number, 9999);
        tcp.ack = true;
        tcp.acknowledgment_number = own.sequence_number.wrapping_add(own.syn.into());
        Self { src_mac: self.dst_mac, dst_mac: self.src_mac, src: self.dst, dst: self.src, tcp }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let link = PacketBuilder::ethernet2(self.src_mac, self.dst_mac);
        let network = match (self.src, self.dst) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => link.ipv4(src.octets(), dst.octets(), 64),
            (IpAddr::V6(src), IpAddr::V6(dst)) => link.ipv6(src.octets(), dst.octets(), 64),
            _ => panic!("the addresses are of two families: {self:?}"),
        };
        let mut frame = Vec::new();
        network.tcp_header(self.tcp.clone()).write(&mut frame, &[]).unwrap();
        frame
    }
}
