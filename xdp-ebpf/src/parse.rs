//! Finds the fields that rules match, and says whether the frame is malformed.

use bytemuck::{Pod, Zeroable};
use xdpd_abi::tables::{NO_BYTE, NO_SHORT};

use crate::sys::frame::Frame;
use crate::sys::settings::on;

const MAX_VLAN_TAGS: usize = 4;
const MAX_EXTENSION_HEADERS: usize = 8;

const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;
const VLAN: u16 = 0x8100;
const IPV6: u16 = 0x86DD;
const SLOW_PROTOCOLS: u16 = 0x8809;
const SERVICE_VLAN: u16 = 0x88A8;

const HOP_BY_HOP: u8 = 0;
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const ICMPV6: u8 = 58;
const DESTINATION_OPTIONS: u8 = 60;
const SCTP: u8 = 132;

/// An address at the top of 128 bits.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

/// Facts about a packet, in one word so that they take one register.
#[derive(Clone, Copy)]
pub struct Traits(pub u64);

impl Traits {
    /// The source could be read. The rest of the header may still be malformed.
    pub const IPV4: u64 = 1;
    pub const IPV6: u64 = 2;
    pub const FRAGMENT: u64 = 4;
    /// ARP, neighbour discovery, MLD or LACP.
    pub const NEIGHBOR: u64 = 8;

    #[inline(always)]
    pub fn any(self, traits: u64) -> bool {
        self.0 & traits != 0
    }
}

/// A field that the packet lacks holds `NO_BYTE` or `NO_SHORT`.
pub struct Packet {
    pub traits: Traits,
    pub src: Address,
    pub dst: Address,
    pub proto: u64,
    pub sport: u64,
    pub dport: u64,
    /// Filled only for a policy that matches one of them.
    pub rare: RareFields,
}

pub struct RareFields {
    pub vlan: u32,
    pub ether_type: u32,
    pub length: u32,
    pub hop_limit: u32,
    pub tcp_flags: u32,
    pub icmp_type: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Tag {
    control: u16,
    ether_type: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ipv4 {
    version_and_length: u8,
    service: u8,
    total_length: u16,
    id: u16,
    fragment: u16,
    ttl: u8,
    proto: u8,
    checksum: u16,
    src: u32,
    dst: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ipv6 {
    version: u8,
    flow: [u8; 3],
    payload_length: u16,
    next_header: u8,
    hop_limit: u8,
    src: [u64; 2],
    dst: [u64; 2],
}

/// The start of any extension header. Only a fragment header has the third field.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Extension {
    next_header: u8,
    length: u8,
    fragment: u16,
}

/// The start of a TCP header, and all that is needed of UDP and SCTP.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ports {
    src: u16,
    dst: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Tcp {
    ports: Ports,
    numbers: [u16; 4],
    data_offset: u8,
    flags: u8,
}

/// Where the transport header is.
struct Payload {
    offset: u64,
    /// By the IP header, so without Ethernet padding.
    length: u64,
    hop_limit: u8,
    later_fragment: bool,
}

impl Packet {
    #[inline(always)]
    pub fn empty() -> Self {
        Self {
            traits: Traits(0),
            src: Address::default(),
            dst: Address::default(),
            proto: NO_BYTE.into(),
            sport: NO_SHORT.into(),
            dport: NO_SHORT.into(),
            rare: RareFields {
                vlan: NO_SHORT,
                ether_type: NO_SHORT,
                length: NO_SHORT,
                hop_limit: NO_BYTE,
                tcp_flags: NO_BYTE,
                icmp_type: NO_BYTE,
            },
        }
    }

    /// `None` for a malformed frame, of which what could be read is filled in.
    #[inline(always)]
    pub fn parse(&mut self, frame: Frame) -> Option<()> {
        let (ether_type, offset) = self.link(frame)?;
        let payload = if ether_type == IPV4.to_be() {
            self.ipv4(frame, offset)?
        } else if ether_type == IPV6.to_be() {
            self.ipv6(frame, offset)?
        } else {
            if matches!(u16::from_be(ether_type), ARP | SLOW_PROTOCOLS) {
                self.traits.0 |= Traits::NEIGHBOR;
            }
            return Some(());
        };
        if payload.later_fragment {
            return Some(());
        }
        self.transport(frame, &payload)
    }

    /// Returns the type after the tags, in network order, and where its header starts.
    #[inline(always)]
    fn link(&mut self, frame: Frame) -> Option<(u16, u64)> {
        let is_tag = |ether_type| ether_type == VLAN.to_be() || ether_type == SERVICE_VLAN.to_be();
        let mut ether_type: u16 = frame.read(12)?;
        let mut offset = 14;
        for depth in 0..=MAX_VLAN_TAGS {
            if !is_tag(ether_type) {
                break;
            }
            if depth == MAX_VLAN_TAGS {
                return None;
            }
            let tag: Tag = frame.read(offset)?;
            if depth == 0 {
                self.rare.vlan = u32::from(u16::from_be(tag.control) & 0xFFF);
            }
            ether_type = tag.ether_type;
            offset += 4;
        }
        if on!(uses.rare_fields) {
            self.rare.ether_type = u16::from_be(ether_type).into();
        }
        Some((ether_type, offset))
    }

    #[inline(always)]
    fn ipv4(&mut self, frame: Frame, offset: u64) -> Option<Payload> {
        let address = |raw: u32| Address { high: u64::from(raw).swap_bytes(), low: 0 };
        let Some(ip) = frame.read::<Ipv4>(offset) else {
            self.src = address(frame.copy(offset + 12)?);
            self.traits.0 = Traits::IPV4;
            return None;
        };
        self.traits.0 = Traits::IPV4;
        self.src = address(ip.src);
        self.dst = address(ip.dst);
        self.proto = ip.proto.into();

        let header = u64::from(ip.version_and_length & 15) * 4;
        let total = u64::from(u16::from_be(ip.total_length));
        if !(0x45..=0x4F).contains(&ip.version_and_length)
            || total < header
            || offset + total > frame.length
        {
            return None;
        }
        if on!(uses.rare_fields) {
            self.rare.length = total as u32;
            self.rare.hop_limit = ip.ttl.into();
        }
        let mut later_fragment = false;
        if ip.fragment & 0x3FFF_u16.to_be() != 0 {
            self.traits.0 |= Traits::FRAGMENT;
            later_fragment = ip.fragment & 0x1FFF_u16.to_be() != 0;
        }
        Some(Payload {
            offset: offset + header,
            length: total - header,
            hop_limit: 0,
            later_fragment,
        })
    }

    #[inline(always)]
    fn ipv6(&mut self, frame: Frame, offset: u64) -> Option<Payload> {
        let address = |[high, low]: [u64; 2]| Address { high: high.to_be(), low: low.to_be() };
        let Some(ip) = frame.read::<Ipv6>(offset) else {
            self.src = address(frame.copy(offset + 8)?);
            self.traits.0 = Traits::IPV6;
            return None;
        };
        self.traits.0 = Traits::IPV6;
        self.src = address(ip.src);
        self.dst = address(ip.dst);

        let mut payload = Payload {
            offset: offset + 40,
            length: u16::from_be(ip.payload_length).into(),
            hop_limit: ip.hop_limit,
            later_fragment: false,
        };
        if ip.version >> 4 != 6 || payload.offset + payload.length > frame.length {
            return None;
        }
        if on!(uses.rare_fields) {
            self.rare.length = (payload.length as u32 + 40).min(0xFFFF);
            self.rare.hop_limit = ip.hop_limit.into();
        }
        self.proto = self.extension_headers(frame, ip.next_header, &mut payload)?.into();
        Some(payload)
    }

    /// Moves `payload` past them, and returns the protocol that follows.
    #[inline(always)]
    fn extension_headers(
        &mut self,
        frame: Frame,
        mut kind: u8,
        payload: &mut Payload,
    ) -> Option<u8> {
        for depth in 0..=MAX_EXTENSION_HEADERS {
            if !matches!(
                kind,
                HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS
            ) {
                break;
            }
            if depth == MAX_EXTENSION_HEADERS {
                return None;
            }
            let header: Extension = frame.copy(payload.offset)?;
            let size = match kind {
                FRAGMENT => 8,
                AUTHENTICATION => (u64::from(header.length) + 2) * 4,
                _ => (u64::from(header.length) + 1) * 8,
            };
            payload.length = payload.length.checked_sub(size)?;
            payload.offset += size;
            // With no offset and nothing to follow, it is a whole packet (RFC 6946).
            if kind == FRAGMENT && header.fragment & 0xFFF9_u16.to_be() != 0 {
                self.traits.0 |= Traits::FRAGMENT;
                if header.fragment & 0xFFF8_u16.to_be() != 0 {
                    payload.later_fragment = true;
                    return Some(header.next_header);
                }
            }
            kind = header.next_header;
        }
        Some(kind)
    }

    #[inline(always)]
    fn transport(&mut self, frame: Frame, payload: &Payload) -> Option<()> {
        let holds = |header: u64| (payload.length >= header).then_some(());
        let ports: Ports = match self.proto as u8 {
            UDP => holds(8).and(frame.read(payload.offset))?,
            SCTP => holds(12).and(frame.read(payload.offset))?,
            TCP => {
                holds(20)?;
                let tcp: Tcp = frame.read(payload.offset)?;
                holds(u64::from(tcp.data_offset >> 4) * 4)?;
                self.rare.tcp_flags = tcp.flags.into();
                tcp.ports
            }
            ICMP | ICMPV6 => {
                holds(8)?;
                let kind: u8 = frame.read(payload.offset)?;
                self.rare.icmp_type = kind.into();
                if self.is_neighbor_message(kind, payload.hop_limit) {
                    self.traits.0 |= Traits::NEIGHBOR;
                }
                return Some(());
            }
            _ => return Some(()),
        };
        self.sport = u16::from_be(ports.src).into();
        self.dport = u16::from_be(ports.dst).into();
        Some(())
    }

    /// Only what cannot have crossed a router counts, or anyone could use these types to get in.
    #[inline(always)]
    fn is_neighbor_message(&self, kind: u8, hop_limit: u8) -> bool {
        let link_local_source = self.src.high >> 54 == 0xFE80 >> 6;
        let link_multicast = self.dst.high >> 48 == 0xFF02;
        self.traits.0 == Traits::IPV6
            && self.proto == u64::from(ICMPV6)
            && match kind {
                133..=137 => hop_limit == 255,
                130..=132 | 143 => link_local_source || link_multicast,
                _ => false,
            }
    }
}

/// The two MAC addresses, each at the top of a word.
#[inline(always)]
pub fn macs(frame: Frame) -> (u64, u64) {
    let [first, second]: [u32; 2] = frame.read(0).unwrap_or_default();
    let third: u32 = frame.read(8).unwrap_or_default();
    let [first, second, third] = [first, second, third].map(|word| u64::from(u32::from_be(word)));
    (second << 48 | third << 16, first << 32 | (second >> 16) << 16)
}
