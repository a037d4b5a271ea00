//! Turns each record of a capture into the Ethernet frame that XDP would see, and counts the fixes.

use std::collections::BTreeMap;

use etherparse::err::Layer;
use etherparse::err::packet::SliceError;
use etherparse::{EtherType, IpNumber, LaxSlicedPacket};
use pcap_file::DataLink;

use super::cooked::{Cooked, SOME_HOST};
use crate::words::counted;

const MAX_FRAME_BYTES: usize = 65_535;
const SOME_SENDER: [u8; 6] = [2, 0, 0, 0, 0, 2];

pub struct Frame {
    /// The frame's number in the file, from 1, as Wireshark counts.
    pub number: u64,
    /// The Ethernet frame, at its original length.
    pub bytes: Vec<u8>,
    /// How many of `bytes` are real. Zeros stand in for the rest, which the snap length cut off.
    pub captured: usize,
}

impl Frame {
    /// Whether the snap length has cut off header fields that rules match, such as the ports.
    pub fn lacks_headers(&self) -> bool {
        if self.captured == self.bytes.len() {
            return false;
        }
        let Ok(packet) = LaxSlicedPacket::from_ethernet(&self.bytes[..self.captured]) else {
            return true;
        };
        if let Some((SliceError::Len(_), layer)) = packet.stop_err
            && layer != Layer::TcpHeader
        {
            return true;
        }
        packet.ip_payload().is_some_and(|transport| {
            let needed = match transport.ip_number {
                // Up to and including the window field. No rule looks at the TCP options.
                IpNumber::TCP => 16,
                IpNumber::UDP | IpNumber::SCTP | IpNumber::ICMP | IpNumber::IPV6_ICMP => 8,
                _ => 0,
            };
            transport.payload.len() < needed
        })
    }
}

/// The link types that can be turned into Ethernet.
#[derive(Clone, Copy)]
pub enum Link {
    Ethernet,
    Cooked,
    CookedVersion2,
    /// An IP packet after this many bytes of link header, as on a tunnel or a BSD loopback.
    Ip(usize),
}

impl Link {
    pub fn of(link_type: DataLink) -> Option<Self> {
        Some(match link_type {
            DataLink::ETHERNET => Self::Ethernet,
            DataLink::LINUX_SLL => Self::Cooked,
            DataLink::LINUX_SLL2 => Self::CookedVersion2,
            DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => Self::Ip(0),
            // Older tools write their platform's DLT_RAW, which is 12 or 14.
            other if matches!(u32::from(other), 12 | 14) => Self::Ip(0),
            DataLink::NULL | DataLink::LOOP => Self::Ip(4),
            _ => return None,
        })
    }
}

pub fn unreadable_link(link_type: DataLink) -> String {
    format!(
        "its link type is {link_type:?}; only Ethernet, raw IP and the cooked form of \
         `tcpdump -i any` can be read"
    )
}

/// How many records were read, and how many of them were changed or skipped, by cause.
#[derive(Default)]
pub struct Notes {
    pub(super) records: u64,
    padded: u64,
    cooked: u64,
    raw_ip: u64,
    outgoing: u64,
    oversized: u64,
    headless: u64,
    /// The records skipped for an unsupported link type, by that type's number.
    other_links: BTreeMap<u32, u64>,
}

impl Notes {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let cases = [
            (self.padded, "cut short by the snap length, and padded with zeros"),
            (self.cooked, "in cooked form, given a made-up Ethernet header"),
            (self.raw_ip, "in raw IP form, given a made-up Ethernet header"),
            (self.outgoing, "skipped as outgoing: XDP sees only what arrives"),
            (self.oversized, "skipped as over 65,535 bytes: capture with GRO and GSO off"),
            (self.headless, "skipped for a link or IP header that is incomplete or damaged"),
        ];
        let other_links = self.other_links.iter().map(|(&number, &count)| {
            (count, format!("skipped for the link type {:?}", DataLink::from(number)))
        });
        let cases = cases.into_iter().map(|(count, what)| (count, what.into())).chain(other_links);
        let cases = cases.filter(|(count, _)| *count > 0);
        cases.map(|(count, what)| format!("{} {what}", counted(count, "frame")))
    }

    /// If every record had an unsupported link type, returns one of those types to report.
    pub(super) fn only_unreadable_link(&self) -> Option<DataLink> {
        let (&first, _) = self.other_links.first_key_value()?;
        (self.other_links.values().sum::<u64>() == self.records).then(|| first.into())
    }

    /// Returns the record as a frame, or `None` to skip it. `length` is its length on the wire.
    pub(super) fn convert(
        &mut self,
        link: DataLink,
        record: &[u8],
        length: usize,
    ) -> Option<Frame> {
        self.records += 1;
        let Some(link) = Link::of(link) else {
            *self.other_links.entry(link.into()).or_default() += 1;
            return None;
        };
        let cooked = match link {
            Link::Cooked => Cooked::first_version(record),
            Link::CookedVersion2 => Cooked::second_version(record),
            _ => None,
        };
        if cooked.as_ref().is_some_and(Cooked::is_outgoing) {
            self.outgoing += 1;
            return None;
        }
        let ethernet = match link {
            Link::Ethernet => Some(record.to_vec()),
            Link::Cooked | Link::CookedVersion2 => cooked.as_ref().map(Cooked::to_ethernet),
            Link::Ip(header_bytes) => record.get(header_bytes..).and_then(ip_to_ethernet),
        };
        let Some(mut bytes) = ethernet else {
            self.headless += 1;
            return None;
        };
        let (captured, missing) = (bytes.len(), length.saturating_sub(record.len()));
        if captured + missing > MAX_FRAME_BYTES {
            self.oversized += 1;
            return None;
        }
        self.cooked += u64::from(cooked.is_some());
        self.raw_ip += u64::from(matches!(link, Link::Ip(_)));
        self.padded += u64::from(missing > 0);
        bytes.resize(captured + missing, 0);
        Some(Frame { number: self.records, bytes, captured })
    }
}

fn ip_to_ethernet(packet: &[u8]) -> Option<Vec<u8>> {
    let EtherType(ether_type) = match packet.first()? >> 4 {
        4 => EtherType::IPV4,
        6 => EtherType::IPV6,
        _ => return None,
    };
    Some([&SOME_HOST[..], &SOME_SENDER, &ether_type.to_be_bytes(), packet].concat())
}
