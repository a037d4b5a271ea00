//! The most rules that a policy can have, made so that packets come close to each and match none.

use std::net::Ipv4Addr;

use fastrand::Rng;
use xdpd_lab::Program;
use xdpd_lab::frame::ACK;

use crate::workload::{Flow, Workload};

const RULES: usize = 16_384;
/// Each number's key, the values that the packets have, and the largest that there is.
const NUMBERS: [(&str, (u32, u32), u32); 4] = [
    ("sport", (30_000, 34_095), 65_535),
    ("dport", (20_000, 24_095), 65_535),
    ("length", (46, 46), 1500),
    ("hop_limit", (ACK as u32, ACK as u32), 255),
];
/// The /8 that the packets have in each.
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

/// Keeps the bits of a random flow that the masks have, for an address and for a port.
fn workload(address_bits: u32, port_bits: u16) -> Workload {
    Workload::flows(Program::PASS, |flow| Flow {
        src: ADDRESSES[0].1 | flow.src & address_bits,
        dst: ADDRESSES[1].1 | flow.src >> 8 & address_bits,
        sport: NUMBERS[0].1.0 as u16 + (flow.sport & port_bits),
        dport: NUMBERS[1].1.0 as u16 + (flow.dport & port_bits),
        ..flow
    })
}

/// Each rule has a random range in six fields, and all but one of those hold the packets.
pub fn in_wide_fields() -> (String, Workload) {
    let mut random = Rng::with_seed(10);
    let policy = policy(|_| {
        let (missed, mut matches) = (random.usize(..6), Vec::new());
        for (key, (low, high), most) in NUMBERS {
            let (first, last) = match (matches.len() == missed, random.bool()) {
                (false, _) => (random.u32(..=low), random.u32(high..=most)),
                (true, false) => (0, random.u32(low / 2..low)),
                (true, true) => (random.u32(high + 1..high.midpoint(most)), most),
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

/// The worst case: each rule lists a few scattered values in those fields, so no order sets any rules
/// apart. The packets' ports are both even, and each rule has only odd ones on one side.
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
