//! Lists of prefixes shaped like real ones, and addresses in and out of them.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use xdpd_lab::test_data;

/// Prefix lengths, and how many in a thousand have each: mostly hosts and /24s, as in blocklists.
const LENGTHS4: &[(u8, u32)] = &[
    (32, 550),
    (31, 20),
    (30, 20),
    (29, 20),
    (28, 15),
    (27, 10),
    (26, 10),
    (25, 5),
    (24, 270),
    (23, 35),
    (22, 30),
    (21, 8),
    (20, 4),
    (19, 2),
    (16, 1),
];
/// The same for IPv6: mostly sites and single networks, and some whole allocations.
const LENGTHS6: &[(u8, u32)] =
    &[(32, 20), (36, 20), (40, 50), (44, 70), (46, 20), (47, 20), (48, 450), (56, 100), (64, 250)];
/// The regional registries' blocks: the first /32 of each, and how many /32s are in use after it.
const REGISTRIES: &[(u32, u32)] = &[
    (0x2001_0200, 0x4A00),
    (0x2400_0000, 0x8_0000),
    (0x2600_0000, 0x8_0000),
    (0x2800_0000, 0x7_0000),
    (0x2A00_0000, 0x10_0000),
    (0x2C0F_0000, 0x1_0000),
];
const ALLOCATIONS: usize = 30_000;

/// Reads the first column of a public list. Empty without the test data.
fn public_addresses(name: &str) -> Vec<IpAddr> {
    let text = test_data(name).map(|path| std::fs::read_to_string(path).expect(name));
    let text = text.unwrap_or_default();
    text.lines().filter_map(|line| line.split(['\t', '/']).next()?.parse().ok()).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefix {
    pub first: u128,
    pub length: u8,
    /// The bits in an address: 32 or 128.
    pub width: u8,
}

impl Prefix {
    fn around(address: u128, length: u8, width: u8) -> Self {
        Self { first: address >> (width - length) << (width - length), length, width }
    }

    pub fn last(self) -> u128 {
        self.first + ((1 << (self.width - self.length)) - 1)
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", address(self.first, self.width), self.length)
    }
}

fn address(bits: u128, width: u8) -> IpAddr {
    match width {
        32 => Ipv4Addr::from_bits(bits as u32).into(),
        _ => Ipv6Addr::from_bits(bits).into(),
    }
}

fn pick_length(shares: &[(u8, u32)], random: &mut Rng) -> u8 {
    let (drawn, mut sum) = (random.u32(..1000), 0);
    let reaches = |&&(_, share): &&(u8, u32)| {
        sum += share;
        drawn < sum
    };
    shares.iter().find(reaches).expect("the shares add up to 1000").0
}

/// Returns a random unicast address outside the networks that are special to a host or to the lab.
pub fn public_ipv4(random: &mut Rng) -> u32 {
    loop {
        let address = random.u32(1 << 24..224 << 24);
        if ![10, 127, 198].contains(&(address >> 24)) {
            return address;
        }
    }
}

/// Distinct prefixes of one family. Some lie inside others.
pub struct List {
    pub prefixes: Vec<Prefix>,
    /// The IPv6 /32s in use. Unlisted addresses come from these too, so a lookup cannot miss early.
    allocations: Vec<u32>,
}

impl List {
    fn distinct(count: usize, prefixes: impl Iterator<Item = Prefix>) -> Self {
        let mut seen = HashSet::with_capacity(count);
        let prefixes = prefixes.filter(|&prefix| seen.insert(prefix)).take(count).collect();
        Self { prefixes, allocations: Vec::new() }
    }

    /// Single IPv4 addresses: from a real blocklist if there is one, and then random ones.
    pub fn hosts(count: usize) -> Self {
        let mut random = Rng::with_seed(1);
        let real = public_addresses("lists/ipsum.txt").into_iter().filter_map(|host| match host {
            IpAddr::V4(host) => Some(host.to_bits()),
            IpAddr::V6(_) => None,
        });
        let hosts = real.chain(std::iter::repeat_with(|| public_ipv4(&mut random)));
        Self::distinct(count, hosts.map(|host| Prefix::around(host.into(), 32, 32)))
    }

    pub fn ipv4(count: usize) -> Self {
        let mut random = Rng::with_seed(2);
        let next = || {
            Prefix::around(public_ipv4(&mut random).into(), pick_length(LENGTHS4, &mut random), 32)
        };
        Self::distinct(count, std::iter::repeat_with(next))
    }

    /// A few allocations hold many of the prefixes, and each is filled from its low end.
    pub fn ipv6(count: usize) -> Self {
        let mut random = Rng::with_seed(3);
        let real = public_addresses("lists/ipverse_us_ipv6.txt").into_iter();
        let real = real.filter_map(|block| match block {
            IpAddr::V6(block) => Some((block.to_bits() >> 96) as u32),
            IpAddr::V4(_) => None,
        });
        let made = std::iter::repeat_with(|| {
            let (first, size) = REGISTRIES[random.usize(..REGISTRIES.len())];
            first + (random.u32(..size) & !7)
        });
        let mut allocations: Vec<u32> = real.chain(made).take(ALLOCATIONS).collect();
        random.shuffle(&mut allocations);
        let next = || {
            let length = pick_length(LENGTHS6, &mut random);
            let skew = if length == 32 { 1 } else { 3 };
            let allocation = allocations[(random.f64().powi(skew) * ALLOCATIONS as f64) as usize];
            let subnet = random.u32(..) >> random.u32(..8);
            Prefix::around(u128::from(allocation) << 96 | u128::from(subnet) << 64, length, 128)
        };
        let list = Self::distinct(count, std::iter::repeat_with(next));
        Self { allocations, ..list }
    }

    pub fn is_ipv4(&self) -> bool {
        self.prefixes[0].width == 32
    }

    /// Returns random addresses, and whether each is listed. About half of them are.
    pub fn sources(&self, count: usize) -> Vec<(IpAddr, bool)> {
        let mut ranges: Vec<_> = self.prefixes.iter().map(|p| (p.first, p.last())).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
        let is_listed = |bits: u128| {
            ranges[..ranges.partition_point(|range| range.0 <= bits)]
                .last()
                .is_some_and(|range| bits <= range.1)
        };
        let mut random = Rng::with_seed(4);
        let source = |_| {
            let prefix = self.prefixes[random.usize(..self.prefixes.len())];
            if random.bool() {
                return (address(random.u128(prefix.first..=prefix.last()), prefix.width), true);
            }
            let mut anyone = std::iter::repeat_with(|| match random.choice(&self.allocations) {
                Some(&allocation) => u128::from(allocation) << 96 | random.u128(..1 << 96),
                None => public_ipv4(&mut random).into(),
            });
            (address(anyone.find(|&bits| !is_listed(bits)).unwrap(), prefix.width), false)
        };
        (0..count).map(source).collect()
    }
}

/// Formats prefixes one to a line.
pub fn lines<'a>(prefixes: impl IntoIterator<Item = &'a Prefix>) -> String {
    prefixes.into_iter().map(|prefix| format!("{prefix}\n")).collect()
}
