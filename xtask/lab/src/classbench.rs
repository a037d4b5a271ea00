//! ClassBench rule sets: as data, as an xdpd config, and as packets drawn from the rules.

use std::fmt::Write;
use std::fs;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::frame::{ICMP, Packet, SCTP, SYN, TCP, UDP};
use crate::scale::test_data;

pub const ANY_PORT: RangeInclusive<u16> = 0..=u16::MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// An address without host bits, and the length of its prefix.
    pub src: (Ipv4Addr, u8),
    pub dst: (Ipv4Addr, u8),
    pub sport: RangeInclusive<u16>,
    pub dport: RangeInclusive<u16>,
    pub proto: Option<u8>,
    /// The TCP flags that must be set, and those that must be clear.
    pub flags: (u8, u8),
}

/// Loads a rule set such as `acl1_10k` from the test data. Without test data, generates as many
/// rules of a similar shape.
pub fn load(name: &str) -> Vec<Rule> {
    match test_data(&format!("rules/{name}")) {
        Some(path) => parse(&fs::read_to_string(path).unwrap()),
        None => generate(name, 0),
    }
}

/// Generates 10,000 rules, of which 40% have short prefixes in both addresses, as in some
/// ClassBench families. The most specific rules come first, so that wide rules do not hide them.
pub fn with_short_prefixes() -> Vec<Rule> {
    let mut rules = generate("short_10k", 40);
    rules.sort_by_key(|rule| {
        let [sport, dport] = [&rule.sport, &rule.dport].map(|ports| ports.len().ilog2());
        sport + dport + u32::from(64 - rule.src.1 - rule.dst.1)
    });
    rules
}

/// Parses a ClassBench file. Ignores ports and flags on rules whose protocol has none.
pub fn parse(text: &str) -> Vec<Rule> {
    let lines = text.lines().filter(|line| !line.trim().is_empty());
    lines.map(|line| rule(line).unwrap_or_else(|| panic!("not ClassBench: {line}"))).collect()
}

fn rule(line: &str) -> Option<Rule> {
    let prefix = |text: &str| {
        let (address, length) = text.split_once('/')?;
        Some(network(address.parse::<Ipv4Addr>().ok()?.into(), length.parse().ok()?))
    };
    let ports = |text: &str| {
        let (first, last) = text.split_once(" : ")?;
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let masked = |text: &str| {
        let hex = |text: &str| u16::from_str_radix(text.strip_prefix("0x")?, 16).ok();
        text.split_once('/').and_then(|(value, mask)| hex(value).zip(hex(mask)))
    };
    let mut columns = line.strip_prefix('@')?.split('\t');
    let (src, dst) = (prefix(columns.next()?)?, prefix(columns.next()?)?);
    let (sport, dport) = (ports(columns.next()?)?, ports(columns.next()?)?);
    let (proto, (flags, mask)) = (masked(columns.next()?)?, masked(columns.next()?)?);
    let proto = (proto.1 != 0).then_some(proto.0 as u8);
    let flags = (((flags & mask) >> 8) as u8, ((!flags & mask) >> 8) as u8);
    Some(Rule { src, dst, sport, dport, proto, flags }.without_impossible_fields())
}

fn generate(name: &str, short_percent: usize) -> Vec<Rule> {
    let mut random = Rng::with_seed(name.bytes().map(u64::from).sum());
    let sites: Vec<u32> = (0..200).map(|_| random.u32(..)).collect();
    let prefix = |random: &mut Rng, number: usize| {
        let address = sites[random.usize(..sites.len())] ^ random.u32(..4096);
        let lengths = match number % 100 < short_percent {
            true => [0, 0, 1, 2, 4, 6, 8, 8, 12, 16],
            false => [8, 16, 22, 24, 28, 31, 32, 32, 32, 32],
        };
        network(address, random.choice(lengths).unwrap())
    };
    let ports = |random: &mut Rng| {
        let port = random.u16(1..2000);
        random.choice([ANY_PORT, ANY_PORT, 1024..=65535, port..=port, port..=port + 9]).unwrap()
    };
    let rules = (0..if name.ends_with("10k") { 10_000 } else { 1000 }).map(|number| Rule {
        src: prefix(&mut random, number),
        dst: prefix(&mut random, number),
        sport: ports(&mut random),
        dport: ports(&mut random),
        proto: random.choice([Some(TCP), Some(TCP), Some(UDP), Some(ICMP), None]).unwrap(),
        flags: random.choice([(0, 0), (0, 0), (0, SYN)]).unwrap(),
    });
    rules.map(Rule::without_impossible_fields).collect()
}

fn host_bits(length: u8) -> u32 {
    u32::MAX.checked_shr(length.into()).unwrap_or(0)
}

fn network(address: u32, length: u8) -> (Ipv4Addr, u8) {
    ((address & !host_bits(length)).into(), length)
}

impl Rule {
    fn without_impossible_fields(mut self) -> Self {
        if !matches!(self.proto, None | Some(TCP | UDP | SCTP)) {
            (self.sport, self.dport) = (ANY_PORT, ANY_PORT);
        }
        if self.proto != Some(TCP) {
            self.flags = (0, 0);
        }
        self
    }

    /// A random packet that this rule matches. An earlier rule may match it too.
    pub fn packet(&self, random: &mut Rng) -> Packet {
        let [src, dst] = [self.src, self.dst].map(|(address, length)| {
            Ipv4Addr::from(u32::from(address) | random.u32(..) & host_bits(length)).into()
        });
        Packet {
            src,
            dst,
            proto: self.proto.unwrap_or(if random.bool() { TCP } else { UDP }),
            sport: random.u16(self.sport.clone()),
            dport: random.u16(self.dport.clone()),
            flags: (random.u8(..) | self.flags.0) & !self.flags.1,
            ..Packet::default()
        }
    }
}

/// Generates packets, each for a rule that is chosen uniformly at random.
pub fn packets(rules: &[Rule], count: usize, seed: u64) -> Vec<Packet> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| rules[random.usize(..rules.len())].packet(&mut random)).collect()
}

/// Formats TCP flags as in a rule, for example `syn,!ack`.
pub fn flags_text((set, clear): (u8, u8)) -> String {
    let names = ["fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr"].iter().enumerate();
    let named = names.filter(|(bit, _)| (set | clear) >> bit & 1 != 0);
    let words =
        named.map(|(bit, name)| format!("{}{name}", ["!", ""][usize::from(set >> bit & 1)]));
    words.collect::<Vec<_>>().join(",")
}

/// Formats the rules as a config's `[[rules]]`, named `r0`, `r1` and so on. `action` gives the
/// action for each position.
pub fn toml<'a>(rules: &[Rule], action: impl Fn(usize) -> &'a str) -> String {
    let mut text = String::new();
    for (position, rule) in rules.iter().enumerate() {
        text += "[[rules]]\n";
        let mut put = |key: &str, value: String| writeln!(text, "{key} = \"{value}\"").unwrap();
        put("name", format!("r{position}"));
        for (key, (address, length)) in [("src", rule.src), ("dst", rule.dst)] {
            put(key, format!("{address}/{length}"));
        }
        for (key, ports) in [("sport", &rule.sport), ("dport", &rule.dport)] {
            if *ports != ANY_PORT {
                put(key, format!("{}-{}", ports.start(), ports.end()));
            }
        }
        if let Some(proto) = rule.proto {
            put("proto", proto.to_string());
        }
        if rule.flags != (0, 0) {
            put("tcp_flags", flags_text(rule.flags));
        }
        put("action", action(position).into());
    }
    text
}
