//! The datagrams of sFlow version 5, with flow samples of raw headers.

use std::net::IpAddr;

const VERSION: u32 = 5;
const FLOW_SAMPLE: u32 = 1;
/// The sample format for an interface whose index needs more than 24 bits.
const EXPANDED_FLOW_SAMPLE: u32 = 3;
const RAW_HEADER: u32 = 1;
const ETHERNET: u32 = 1;
/// The length of the frame check sequence, which sFlow counts and XDP never sees.
const STRIPPED: u32 = 4;
/// Output interfaces as a format and a value: "discarded by a filter", and "unknown".
const DISCARDED: [u32; 2] = [1, 258];
const UNKNOWN: [u32; 2] = [0, 0];

pub const HEADER_BYTES: usize = 128;
/// This many samples fit into the minimum MTU of IPv6.
pub const MAX_SAMPLES: usize = 5;

pub struct FlowSample<'a> {
    pub sequence: u32,
    /// The interface's index.
    pub index: u32,
    /// `rate` is the packets that this sample stands for, and `pool` the interface's sum of rates.
    pub rate: u32,
    pub pool: u32,
    pub is_dropped: bool,
    pub frame_length: u32,
    pub header: &'a [u8],
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// Encodes a tag, the length of the bytes, and the bytes, padded to whole words.
fn tagged(tag: u32, bytes: &[u8]) -> Vec<u8> {
    let padding = vec![0; bytes.len().next_multiple_of(4) - bytes.len()];
    [&words(&[tag, bytes.len() as u32]), bytes, &padding].concat()
}

impl FlowSample<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let Self { sequence, index, rate, pool, .. } = *self;
        let [format, output] = if self.is_dropped { DISCARDED } else { UNKNOWN };
        let is_compact = index < 1 << 24;
        let tag = if is_compact { FLOW_SAMPLE } else { EXPANDED_FLOW_SAMPLE };
        let start = match is_compact {
            true => words(&[sequence, index, rate, pool, 0, index, format << 30 | output, 1]),
            false => words(&[sequence, 0, index, rate, pool, 0, 0, index, format, output, 1]),
        };
        let record =
            [words(&[ETHERNET, self.frame_length + STRIPPED]), tagged(STRIPPED, self.header)];
        tagged(tag, &[start, tagged(RAW_HEADER, &record.concat())].concat())
    }
}

pub fn datagram(agent: IpAddr, sequence: u32, uptime_ms: u32, samples: &[Vec<u8>]) -> Vec<u8> {
    let (family, address) = match agent {
        IpAddr::V4(address) => (1, address.octets().to_vec()),
        IpAddr::V6(address) => (2, address.octets().to_vec()),
    };
    let rest = words(&[0, sequence, uptime_ms, samples.len() as u32]);
    [words(&[VERSION, family]), address, rest, samples.concat()].concat()
}
