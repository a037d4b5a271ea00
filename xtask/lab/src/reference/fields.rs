//! The reference model's parser. It reads headers with etherparse, and shares no code with the eBPF
//! programs.

use std::net::IpAddr;

use crate::frame::{
    AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ICMP, ICMPV6, ROUTING, SCTP, TCP,
    UDP,
};
use etherparse::{
    Ethernet2Slice, Icmpv6Slice, IpAuthHeaderSlice, Ipv4HeaderSlice, Ipv6FragmentHeaderSlice,
    Ipv6HeaderSlice, Ipv6RawExtHeaderSlice, SingleVlanSlice, TcpHeaderSlice, UdpHeaderSlice,
};

/// The fields that rules match as numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Proto,
    Sport,
    Dport,
    IcmpType,
    IcmpCode,
    TcpWindow,
    Dscp,
    Length,
    HopLimit,
    Vlan,
    EtherType,
    RxQueue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Established,
    Related,
    Listening,
    None,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Established, Self::Related, Self::Listening, Self::None];

    pub fn word(self) -> &'static str {
        ["established", "related", "listening", "none"][self as usize]
    }
}

#[derive(Debug, Default)]
pub struct Fields {
    /// The state cannot be read from the frame, so it is `None` until [`Self::with_state`] sets it.
    pub state: Option<State>,
    pub malformed: bool,
    pub neighbor: bool,
    pub src_mac: [u8; 6],
    pub dst_mac: [u8; 6],
    pub src: Option<IpAddr>,
    pub dst: Option<IpAddr>,
    pub fragment: Option<bool>,
    pub is_later_fragment: bool,
    /// What follows a TCP, UDP or ICMP header.
    pub payload: Option<Vec<u8>>,
    pub tcp_flags: Option<u8>,
    numbers: [Option<u16>; Number::RxQueue as usize + 1],
}

impl Fields {
    pub fn of(frame: &[u8]) -> Self {
        let mut fields = Self::default();
        fields.malformed = fields.link(frame).is_none();
        fields
    }

    pub fn with_state(self, state: State) -> Self {
        Self { state: Some(state), ..self }
    }

    pub fn get(&self, number: Number) -> Option<u16> {
        self.numbers[number as usize]
    }

    fn put(&mut self, number: Number, value: impl Into<u16>) {
        self.numbers[number as usize] = Some(value.into());
    }

    fn link(&mut self, frame: &[u8]) -> Option<()> {
        // A BPF test run always uses queue 0.
        self.put(Number::RxQueue, 0u16);
        let ethernet = Ethernet2Slice::from_slice_without_fcs(frame).ok()?;
        (self.src_mac, self.dst_mac) = (ethernet.source(), ethernet.destination());
        let (mut kind, mut rest, mut tags) = (ethernet.ether_type().0, ethernet.payload_slice(), 0);
        while matches!(kind, 0x8100 | 0x88A8) {
            let tag = SingleVlanSlice::from_slice(rest).ok().filter(|_| tags < 4)?;
            if tags == 0 {
                self.put(Number::Vlan, tag.vlan_identifier().value());
            }
            (kind, rest, tags) = (tag.ether_type().0, tag.payload_slice(), tags + 1);
        }
        self.put(Number::EtherType, kind);
        self.neighbor = matches!(kind, 0x0806 | 0x8809);
        match kind {
            0x0800 => self.ipv4(rest),
            0x86DD => self.ipv6(rest),
            _ => Some(()),
        }
    }

    fn ipv4(&mut self, packet: &[u8]) -> Option<()> {
        self.src = Some(<[u8; 4]>::try_from(packet.get(12..16)?).ok()?.into());
        let ip = Ipv4HeaderSlice::from_slice(packet).ok()?;
        let payload = packet.get(ip.slice().len()..ip.total_len().into())?;
        self.dst = Some(ip.destination_addr().into());
        self.fragment = Some(ip.is_fragmenting_payload());
        self.put(Number::Length, ip.total_len());
        self.put(Number::HopLimit, ip.ttl());
        self.put(Number::Dscp, ip.dcp().value());
        self.put(Number::Proto, ip.protocol().0);
        self.is_later_fragment = ip.fragments_offset().value() != 0;
        if self.is_later_fragment { Some(()) } else { self.transport(ip.protocol().0, payload) }
    }

    fn ipv6(&mut self, packet: &[u8]) -> Option<()> {
        self.src = Some(<[u8; 16]>::try_from(packet.get(8..24)?).ok()?.into());
        let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
        let length = match (ip.payload_length(), ip.next_header().0) {
            (0, HOP_BY_HOP) => packet.len() as u16 - 40,
            (stated, _) => stated,
        };
        let mut rest = packet[40..].get(..length.into())?;
        self.dst = Some(ip.destination_addr().into());
        self.fragment = Some(false);
        self.put(Number::Length, length.saturating_add(40));
        self.put(Number::HopLimit, ip.hop_limit());
        self.put(Number::Dscp, ip.traffic_class() >> 2);

        let (mut kind, mut headers, mut is_later) = (ip.next_header().0, 0, false);
        while !is_later {
            let header = match kind {
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => {
                    Ipv6RawExtHeaderSlice::from_slice(rest).ok()?.slice()
                }
                // etherparse refuses the shortest length, which Linux steps over like any other.
                AUTHENTICATION if rest.get(1) == Some(&0) => rest.get(..8)?,
                AUTHENTICATION => IpAuthHeaderSlice::from_slice(rest).ok()?.slice(),
                FRAGMENT => {
                    let header = Ipv6FragmentHeaderSlice::from_slice(rest).ok()?;
                    self.fragment = self.fragment.max(Some(header.is_fragmenting_payload()));
                    is_later = header.fragment_offset().value() != 0;
                    header.slice()
                }
                _ => break,
            };
            (kind, rest, headers) = (header[0], &rest[header.len()..], headers + 1);
        }
        (headers <= 8).then_some(())?;
        self.put(Number::Proto, kind);
        self.is_later_fragment = is_later;
        if is_later {
            return Some(());
        }
        self.transport(kind, rest)?;
        let on_link =
            ip.source_addr().is_unicast_link_local() || ip.destination().starts_with(&[0xFF, 2]);
        self.neighbor = (kind, self.fragment) == (ICMPV6, Some(false))
            && match self.get(Number::IcmpType) {
                Some(133..=137) => ip.hop_limit() == 255,
                Some(130..=132 | 143) => on_link,
                _ => false,
            };
        Some(())
    }

    fn transport(&mut self, proto: u8, payload: &[u8]) -> Option<()> {
        let (sport, dport) = match proto {
            TCP => {
                // Treat a data offset below 5 as 5. Such a header hides nothing, so its ports still
                // match rules.
                let mut payload = payload.to_vec();
                *payload.get_mut(12)? = (*payload.get(12)?).max(0x50);
                let tcp = TcpHeaderSlice::from_slice(&payload).ok()?;
                self.payload = Some(payload[tcp.slice().len()..].to_vec());
                self.tcp_flags = Some(tcp.slice()[13]);
                self.put(Number::TcpWindow, tcp.window_size());
                (tcp.source_port(), tcp.destination_port())
            }
            // SCTP's header starts like UDP's.
            UDP | SCTP => {
                let header = payload.get(..if proto == UDP { 8 } else { 12 })?;
                let udp = UdpHeaderSlice::from_slice(header).ok()?;
                self.payload = (proto == UDP).then(|| payload[8..].to_vec());
                (udp.source_port(), udp.destination_port())
            }
            ICMP | ICMPV6 => {
                // The ICMP and ICMPv6 headers start alike. etherparse's ICMPv4 reader would also
                // validate the body.
                let icmp = Icmpv6Slice::from_slice(payload).ok()?;
                self.payload = Some(icmp.payload().to_vec());
                self.put(Number::IcmpType, icmp.type_u8());
                self.put(Number::IcmpCode, icmp.code_u8());
                return Some(());
            }
            _ => return Some(()),
        };
        self.put(Number::Sport, sport);
        self.put(Number::Dport, dport);
        Some(())
    }
}
