//! Policies with the maximum number of rules, where packets nearly match each rule but match none.

use std::net::Ipv4Addr;

use fastrand::Rng;
use xdpd_lab::Program;
use xdpd_lab::frame::ACK;

use crate::inputs::workload::{Flow, Workload};

const RULES: usize = 16_384;
/// For each numeric field: its key, the range of values in the packets, and its maximum.
const NUMBERS: [(&str, (u32, u32), u32); 4] = [
    ("sport", (30_000, 34_095), 65_535),
    ("dport", (20_000, 24_095), 65_535),
    ("length", (46, 46), 1500),
    ("hop_limit", (ACK as u32, ACK as u32), 255),
];
/// For each address field: its key, and the /8 that the packets' addresses are in.
const ADDRESSES: [(&str, u32); 2] = [("src", 64 << 24), ("dst", 198 << 24)];

fn policy(mut matches_of: impl FnMut(usize) -> Vec<String>) -> String {
    let rule = |number| {
        format!(
            "[[rules]]\nname = 'r{number}'\n{}\naction = 'drop'\n",
            matches_of(number).join("\n")
        )
    };
    (0..RULES).map(rule).collect()
}

/// Makes random flows. The two masks say which bits of the addresses and of the ports vary.
fn workload(address_bits: u32, port_bits: u16) -> Workload {
    Workload::flows(Program::PASS, |flow| Flow {
        src: ADDRESSES[0].1 | flow.src & address_bits,
        dst: ADDRESSES[1].1 | flow.src >> 8 & address_bits,
        sport: NUMBERS[0].1.0 as u16 + (flow.sport & port_bits),
        dport: NUMBERS[1].1.0 as u16 + (flow.dport & port_bits),
        ..flow
    })
}

/// Each rule has a random range in each of six fields. Five of the ranges match the packets.
pub fn in_wide_fields() -> (String, Workload) {
    let mut random = Rng::with_seed(10);
    let policy = policy(|_| {
        let (missed, mut matches) = (random.usize(..6), Vec::new());
        for (key, (low, high), max) in NUMBERS {
            let (first, last) = match (matches.len() == missed, random.bool()) {
                (false, _) => (random.u32(..=low), random.u32(high..=max)),
                (true, false) => (0, random.u32(low / 2..low)),
                (true, true) => (random.u32(high + 1..high.midpoint(max)), max),
            };
            matches.push(format!("{key} = '{first}-{last}'"));
        }
        for (key, network) in ADDRESSES {
            let length = random.u32(1..=8);
            let bits = network >> (32 - length) ^ u32::from(matches.len() == missed);
            matches.push(format!("{key} = '{}/{length}'", Ipv4Addr::from(bits << (32 - length))));
        }
        matches
    });
    (policy, workload(0xFF_FFFF, 0xFFF))
}

/// The worst case: each rule lists a few scattered values in the six fields, so the rules cannot be
/// grouped by any field. Both ports of a packet are even, and each rule has only odd values for one
/// of the ports.
pub fn in_scattered_values() -> (String, Workload) {
    let mut random = Rng::with_seed(11);
    let policy = policy(|number| {
        let mut list = |key: &str, value: &dyn Fn(u32) -> String| {
            format!("{key} = {:?}", [(); 4].map(|()| value(random.u32(..16))))
        };
        let mut matches = Vec::new();
        for (field, (key, (low, _), _)) in NUMBERS.into_iter().enumerate() {
            let odd = u32::from(field == number % 2);
            matches.push(list(key, &|step| (low + 2 * step + odd).to_string()));
        }
        for (key, network) in ADDRESSES {
            matches.push(list(key, &|step| Ipv4Addr::from(network + 2 * step).to_string()));
        }
        matches
    });
    (policy, workload(30, 30))
}
