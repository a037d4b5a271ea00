//! The headers that `tcpdump -i any` puts in place of Ethernet's.

const BROADCAST: u8 = 1;
const MULTICAST: u8 = 2;
const OUTGOING: u8 = 4;
pub const SOME_HOST: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// Smaller values are a length in an Ethernet header, and a Linux protocol code in a cooked one.
const FIRST_ETHER_TYPE: u16 = 0x0600;

pub struct Cooked<'a> {
    packet_type: u8,
    source: &'a [u8],
    protocol: u16,
    payload: &'a [u8],
}

impl<'a> Cooked<'a> {
    /// LINUX_SLL
    pub fn first_version(bytes: &'a [u8]) -> Option<Self> {
        let (header, payload) = bytes.split_at_checked(16)?;
        let protocol = u16::from_be_bytes([header[14], header[15]]);
        Some(Self { packet_type: header[1], source: &header[6..12], protocol, payload })
    }

    /// LINUX_SLL2
    pub fn second_version(bytes: &'a [u8]) -> Option<Self> {
        let (header, payload) = bytes.split_at_checked(20)?;
        let protocol = u16::from_be_bytes([header[0], header[1]]);
        Some(Self { packet_type: header[10], source: &header[12..18], protocol, payload })
    }

    pub fn is_outgoing(&self) -> bool {
        self.packet_type == OUTGOING
    }

    pub fn to_ethernet(&self) -> Vec<u8> {
        let length = self.payload.len().min(1500) as u16;
        let kind = if self.protocol < FIRST_ETHER_TYPE { length } else { self.protocol };
        [&self.destination(), self.source, &kind.to_be_bytes(), self.payload].concat()
    }

    /// Makes up the unrecorded destination MAC. For IP multicast, the group address implies it.
    fn destination(&self) -> [u8; 6] {
        let group = |end: usize| self.payload.get(end - 4..end);
        match (self.packet_type, self.protocol, group(20), group(40)) {
            (BROADCAST, ..) => [0xFF; 6],
            (MULTICAST, 0x0800, Some(&[_, b, c, d]), _) => [1, 0, 0x5E, b & 0x7F, c, d],
            (MULTICAST, 0x86DD, _, Some(&[a, b, c, d])) => [0x33, 0x33, a, b, c, d],
            (MULTICAST, ..) => [3, 0, 0, 0, 0, 1],
            _ => SOME_HOST,
        }
    }
}
