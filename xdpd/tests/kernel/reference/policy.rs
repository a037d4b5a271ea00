//! A policy as plain lists, the first match in it, and how an operator would write it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use xdpd_lab::classbench::flags_text;

use super::fields::{Fields, Number};

/// The addresses from one to another, within one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block(pub IpAddr, pub IpAddr);

pub fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// The address with these low bits, in the family of another.
pub fn like(other: IpAddr, bits: u128) -> IpAddr {
    match other {
        IpAddr::V4(_) => Ipv4Addr::from_bits(bits as u32).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
    }
}

pub fn width(address: IpAddr) -> u32 {
    if address.is_ipv4() { 32 } else { 128 }
}

impl Block {
    pub fn prefix(address: IpAddr, length: u32) -> Self {
        let host = u128::MAX.checked_shr(128 - width(address) + length).unwrap_or(0);
        Self(like(address, bits(address) & !host), like(address, bits(address) | host))
    }

    fn holds(&self, address: IpAddr) -> bool {
        (self.0..=self.1).contains(&address)
    }
}

impl Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = width(self.0) - (bits(self.0) ^ bits(self.1)).count_ones();
        match Self::prefix(self.0, length) == *self {
            true => write!(f, "{}/{length}", self.0),
            false => write!(f, "{}-{}", self.0, self.1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Src,
    Dst,
}

/// One field of a rule, with the values of which any will do.
#[derive(Clone, Debug)]
pub enum Condition {
    Interface(&'static str),
    Number(Number, Vec<RangeInclusive<u16>>),
    /// Blocks, and the names of sets.
    Address(Side, Vec<Block>, Vec<String>),
    Mac(Side, Vec<[u8; 6]>),
    /// Set, and clear.
    TcpFlags(Vec<(u8, u8)>),
    Fragment(bool),
}

fn texts<T: Display>(values: impl IntoIterator<Item = T>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

impl Condition {
    fn written(&self) -> (&'static str, Vec<String>) {
        match self {
            Self::Interface(name) => ("interfaces", texts([name])),
            Self::Number(number, ranges) => {
                let key = match number {
                    Number::Proto => "proto",
                    Number::Sport => "sport",
                    Number::Dport => "dport",
                    Number::IcmpType => "icmp_type",
                    Number::IcmpCode => "icmp_code",
                    Number::TcpWindow => "tcp_window",
                    Number::Dscp => "dscp",
                    Number::Length => "length",
                    Number::HopLimit => "hop_limit",
                    Number::Vlan => "vlan",
                    Number::EtherType => "ether_type",
                    Number::RxQueue => "rx_queue",
                };
                let text = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
                    (first, last) if first == last => first.to_string(),
                    (first, last) => format!("{first}-{last}"),
                };
                (key, ranges.iter().map(text).collect())
            }
            Self::Address(side, blocks, sets) => {
                let sets = texts(sets.iter().map(|name| format!("@{name}")));
                (["src", "dst"][*side as usize], [texts(blocks), sets].concat())
            }
            Self::Mac(side, macs) => {
                let text = |mac: &[u8; 6]| mac.map(|byte| format!("{byte:02x}")).join(":");
                (["src_mac", "dst_mac"][*side as usize], macs.iter().map(text).collect())
            }
            Self::TcpFlags(ways) => ("tcp_flags", ways.iter().copied().map(flags_text).collect()),
            Self::Fragment(wanted) => ("fragment", texts([wanted])),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub conditions: Vec<Condition>,
    pub action: &'static str,
}

impl Rule {
    /// The arguments of xdpctl that add it.
    pub fn command(&self) -> String {
        let mut line = format!("rule add {} --action {}", self.name, self.action);
        for (key, values) in self.conditions.iter().map(Condition::written) {
            for value in values {
                write!(line, " --{} {value}", key.replace('_', "-")).unwrap();
            }
        }
        line
    }
}

#[derive(Debug, Default)]
pub struct Set {
    pub file: Vec<Block>,
    pub runtime: BTreeSet<Block>,
    pub exclude: Vec<Block>,
}

impl Set {
    pub fn entries(&self) -> impl Iterator<Item = &Block> {
        self.file.iter().chain(&self.runtime)
    }

    fn holds(&self, address: IpAddr) -> bool {
        self.entries().any(|entry| entry.holds(address))
            && !self.exclude.iter().any(|excluded| excluded.holds(address))
    }
}

/// The policy of eth0.
#[derive(Debug)]
pub struct Policy {
    pub default: &'static str,
    pub malformed: &'static str,
    pub neighbors: &'static str,
    pub block: bool,
    pub sets: BTreeMap<String, Set>,
    pub runtime_rules: Vec<Rule>,
    pub file_rules: Vec<Rule>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            default: "pass",
            malformed: "drop",
            neighbors: "pass",
            block: true,
            sets: [("block".into(), Set::default())].into(),
            runtime_rules: Vec::new(),
            file_rules: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub struct Decision<'a> {
    pub action: &'static str,
    pub reason: &'static str,
    pub rule: Option<&'a Rule>,
}

impl Policy {
    pub fn decide(&self, packet: &Fields) -> Decision<'_> {
        let is_blocked = self.block && packet.src.is_some_and(|src| self.sets["block"].holds(src));
        let matches = |rule: &&Rule| rule.conditions.iter().all(|it| self.satisfies(packet, it));
        let (action, reason, rule) = if is_blocked {
            ("drop", "block", None)
        } else if packet.malformed {
            (self.malformed, "malformed", None)
        } else if let Some(rule) = self.runtime_rules.iter().chain(&self.file_rules).find(matches) {
            (rule.action, "rule", Some(rule))
        } else {
            (self.default, "default", None)
        };
        let action = if action == "drop" && packet.neighbor { self.neighbors } else { action };
        Decision { action, reason, rule }
    }

    fn satisfies(&self, packet: &Fields, condition: &Condition) -> bool {
        match condition {
            Condition::Interface(name) => *name == "eth0",
            Condition::Number(number, ranges) => packet
                .get(*number)
                .is_some_and(|value| ranges.iter().any(|range| range.contains(&value))),
            Condition::Address(side, blocks, sets) => [packet.src, packet.dst][*side as usize]
                .is_some_and(|address| {
                    blocks.iter().any(|block| block.holds(address))
                        || sets.iter().any(|name| self.sets[name].holds(address))
                }),
            Condition::Mac(side, macs) => {
                macs.contains(&[packet.src_mac, packet.dst_mac][*side as usize])
            }
            Condition::TcpFlags(ways) => packet.tcp_flags.is_some_and(|flags| {
                ways.iter().any(|&(set, clear)| flags & set == set && flags & clear == 0)
            }),
            Condition::Fragment(wanted) => packet.fragment == Some(*wanted),
        }
    }

    /// The file's layer.
    pub fn toml(&self) -> String {
        let Self { default, malformed, neighbors, block, .. } = self;
        let mut text = format!(
            "[interfaces.eth0]\ndefault = {default:?}\nmalformed = {malformed:?}\n\
             neighbors = {neighbors:?}\nblock = {block}\n\
             [pools.both]\ncpus = '0-1'\n[forwards.out]\ndevices = ['eth1']\n"
        );
        for (name, set) in &self.sets {
            let (entries, exclude) = (texts(&set.file), texts(&set.exclude));
            writeln!(text, "[sets.{name}]\nentries = {entries:?}\nexclude = {exclude:?}").unwrap();
        }
        for Rule { name, conditions, action } in &self.file_rules {
            writeln!(text, "[[rules]]\nname = {name:?}\naction = {action:?}").unwrap();
            for (key, values) in conditions.iter().map(Condition::written) {
                match key {
                    "fragment" => writeln!(text, "{key} = {}", values[0]).unwrap(),
                    _ => writeln!(text, "{key} = {values:?}").unwrap(),
                }
            }
        }
        text
    }
}
