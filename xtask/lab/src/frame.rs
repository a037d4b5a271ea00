//! Builds Ethernet frames byte by byte, including unusual and invalid ones.

use std::net::{IpAddr, Ipv4Addr};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;
pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const AUTHENTICATION: u8 = 51;
pub const DESTINATION_OPTIONS: u8 = 60;
pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Clone, Debug)]
pub struct Packet {
    pub src_mac: [u8; 6],
    pub dst_mac: [u8; 6],
    /// Each VLAN tag's EtherType and TCI, outermost first.
    pub tags: Vec<(u16, u16)>,
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The whole byte: DSCP and the two ECN bits.
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// The length of the IPv4 options, in 32-bit words.
    pub options: u8,
    /// Each IPv6 extension header's type, and its length in units of 8 bytes.
    pub extensions: Vec<(u8, u16)>,
    /// The fragment offset in units of 8 bytes, and the "more fragments" flag.
    pub fragment: Option<(u16, bool)>,
    pub fragment_id: u16,
    pub proto: u8,
    pub sport: u16,
    pub dport: u16,
    /// TCP's flags, or ICMP's type.
    pub flags: u8,
    pub window: u16,
    pub sequence: u32,
    pub acknowledgment: u32,
    pub icmp_code: u8,
    /// A ping's identifier.
    pub echo_id: u16,
    pub payload: Vec<u8>,
}

impl Default for Packet {
    fn default() -> Self {
        Self {
            src_mac: [2, 0, 0, 0, 0, 2],
            dst_mac: [2, 0, 0, 0, 0, 1],
            tags: Vec::new(),
            src: Ipv4Addr::new(198, 18, 0, 2).into(),
            dst: Ipv4Addr::new(198, 18, 0, 1).into(),
            traffic_class: 0,
            hop_limit: 64,
            options: 0,
            extensions: Vec::new(),
            fragment: None,
            fragment_id: 1,
            proto: UDP,
            sport: 40000,
            dport: 9,
            flags: 0,
            window: u16::MAX,
            sequence: 0,
            acknowledgment: 0,
            icmp_code: 0,
            echo_id: 0,
            payload: vec![0; 18],
        }
    }
}

impl Packet {
    /// Sets the source address. For an IPv6 source, also replaces an IPv4 destination with an IPv6
    /// one.
    pub fn from(mut self, src: &str) -> Self {
        self.src = src.parse().unwrap();
        if self.src.is_ipv6() && self.dst.is_ipv4() {
            self.dst = "2001:db8::1".parse().unwrap();
        }
        self
    }

    pub fn to(self, dst: &str, dport: u16) -> Self {
        Self { dst: dst.parse().unwrap(), dport, ..self }
    }

    /// The same packet in the other direction: MACs, addresses and ports are swapped.
    pub fn reversed(&self) -> Self {
        Self {
            src_mac: self.dst_mac,
            dst_mac: self.src_mac,
            src: self.dst,
            dst: self.src,
            sport: self.dport,
            dport: self.sport,
            ..self.clone()
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.ethernet(if self.src.is_ipv4() { 0x0800 } else { 0x86DD }, &self.ip())
    }

    /// A frame with this packet's MACs and tags around any contents.
    pub fn ethernet(&self, ether_type: u16, contents: &[u8]) -> Vec<u8> {
        let tags = self.tags.iter().flat_map(|&(kind, control)| [kind, control]);
        let words: Vec<u8> = tags.chain([ether_type]).flat_map(u16::to_be_bytes).collect();
        [&self.dst_mac[..], &self.src_mac, &words, contents].concat()
    }

    /// The packet from its IP header on.
    pub fn ip(&self) -> Vec<u8> {
        let (addresses, transport) =
            ([octets(self.src), octets(self.dst)].concat(), self.transport());
        let (offset, more) = self.fragment.unwrap_or_default();
        if self.src.is_ipv4() {
            let length = 20 + 4 * usize::from(self.options);
            let mut header = vec![0x45 + self.options, self.traffic_class];
            for word in [
                length_field(length + transport.len()),
                self.fragment_id,
                offset | u16::from(more) << 13,
            ] {
                header.extend(word.to_be_bytes());
            }
            header.extend([self.hop_limit, self.proto, 0, 0]);
            header.extend(addresses);
            header.resize(length, 1);
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            return [header, transport].concat();
        }
        let (mut next, mut rest) = (self.proto, transport);
        let fragment = self.fragment.map(|_| (FRAGMENT, 1));
        for &(kind, units) in self.extensions.iter().chain(&fragment).rev() {
            let mut header = vec![0; usize::from(units) * 8];
            header[0] = next;
            match kind {
                FRAGMENT => {
                    header[2..4].copy_from_slice(&(offset << 3 | u16::from(more)).to_be_bytes());
                    header[6..8].copy_from_slice(&self.fragment_id.to_be_bytes());
                }
                AUTHENTICATION => header[1] = (units * 2 - 2) as u8,
                _ => header[1] = (units - 1) as u8,
            }
            (next, rest) = (kind, [header, rest].concat());
        }
        let length = length_field(rest.len()).to_be_bytes();
        let start = (6 << 28 | u32::from(self.traffic_class) << 20).to_be_bytes();
        [&start[..], &length, &[next, self.hop_limit], &addresses, &rest].concat()
    }

    fn transport(&self) -> Vec<u8> {
        let ports = [self.sport.to_be_bytes(), self.dport.to_be_bytes()].concat();
        let numbers = [self.sequence.to_be_bytes(), self.acknowledgment.to_be_bytes()].concat();
        let udp_length = length_field(8 + self.payload.len()).to_be_bytes();
        let (header, sum_at) = match self.proto {
            UDP => ([&ports[..], &udp_length, &[0, 0]].concat(), 6),
            TCP => (
                [&ports[..], &numbers, &[0x50, self.flags], &self.window.to_be_bytes(), &[0; 4]]
                    .concat(),
                16,
            ),
            ICMP | ICMPV6 => (
                [&[self.flags, self.icmp_code, 0, 0][..], &self.echo_id.to_be_bytes(), &[0; 2]]
                    .concat(),
                2,
            ),
            SCTP => return [&ports[..], &[0; 8], &self.payload].concat(),
            _ => return self.payload.clone(),
        };
        let mut bytes = [header, self.payload.clone()].concat();
        let length = (bytes.len() as u16).to_be_bytes();
        let pseudo = [&octets(self.src)[..], &octets(self.dst), &[0, self.proto], &length].concat();
        let sum = checksum(&[if self.proto == ICMP { &[][..] } else { &pseudo }, &bytes].concat());
        let sum = if sum == [0, 0] { [0xFF, 0xFF] } else { sum };
        bytes[sum_at..sum_at + 2].copy_from_slice(&sum);
        bytes
    }
}

/// The value for a 16-bit length field. A length that does not fit is written as zero, as in BIG
/// TCP.
fn length_field(length: usize) -> u16 {
    length.try_into().unwrap_or(0)
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The Internet checksum. It is zero over a header that holds a correct one.
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let mut sum: u64 = bytes.chunks(2).map(word).sum();
    while sum > 0xFFFF {
        sum = (sum & 0xFFFF) + (sum >> 16);
    }
    (!(sum as u16)).to_be_bytes()
}
