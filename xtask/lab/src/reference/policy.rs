//! The model of a policy: plain lists of rules and sets, first-match evaluation, and conversion to
//! TOML and xdpctl commands.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use crate::classbench::flags_text;

use super::fields::{Fields, Number, State};

/// An inclusive range of addresses of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block(pub IpAddr, pub IpAddr);

pub fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// Builds an address of the same family as `other` from the low bits of `bits`.
pub fn address_from_bits(other: IpAddr, bits: u128) -> IpAddr {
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
        Self(
            address_from_bits(address, bits(address) & !host),
            address_from_bits(address, bits(address) | host),
        )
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

/// One field of a rule. It matches if any of its values does.
#[derive(Clone, Debug)]
pub enum Condition {
    Interface(&'static str),
    Number(Number, Vec<RangeInclusive<u16>>),
    /// Blocks, and the names of sets.
    Address(Side, Vec<Block>, Vec<String>),
    Mac(Side, Vec<[u8; 6]>),
    /// Pairs of the flags that must be set and those that must be clear.
    TcpFlags(Vec<(u8, u8)>),
    /// `true`, `false`, `first` or `later`.
    Fragment(&'static str),
    /// A name, with its number in ICMP and in ICMPv6.
    IcmpName(&'static str, [Option<u16>; 2]),
    Llc,
    State(Vec<State>),
    Payload(Vec<Vec<Pattern>>),
    /// The plain values, if any, and the values with a `!`. Both are for the same field.
    Except(Option<Box<Condition>>, Box<Condition>),
}

#[derive(Clone, Debug)]
pub struct Pattern {
    pub offset: usize,
    /// Pairs of a byte and its mask.
    pub bytes: Vec<(u8, u8)>,
}

impl Pattern {
    fn is_in(&self, payload: &[u8]) -> bool {
        let is_there = |(at, (byte, mask))| {
            payload.get(at).is_some_and(|found: &u8| found & mask == byte & mask)
        };
        (self.offset..).zip(self.bytes.iter().copied()).all(is_there)
    }

    fn text(&self) -> String {
        let hex = |part: fn(&(u8, u8)) -> u8| {
            self.bytes.iter().map(|pair| format!("{:02x}", part(pair))).collect::<String>()
        };
        format!("{}:{}/{}", self.offset, hex(|&(byte, _)| byte), hex(|&(_, mask)| mask))
    }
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
            Self::IcmpName(name, _) => ("icmp_type", texts([name])),
            Self::State(states) => ("state", texts(states.iter().map(|state| state.word()))),
            Self::Llc => ("ether_type", texts(["llc"])),
            Self::Payload(ways) => {
                let text = |all: &Vec<Pattern>| texts(all.iter().map(Pattern::text)).join(",");
                ("payload", ways.iter().map(text).collect())
            }
            Self::Except(plain, negated) => {
                let (key, negated) = negated.written();
                let plain = plain.iter().flat_map(|condition| condition.written().1);
                (key, plain.chain(negated.iter().map(|value| format!("!{value}"))).collect())
            }
        }
    }

    fn is_on_state(&self) -> bool {
        match self {
            Self::Except(_, negated) => negated.is_on_state(),
            _ => matches!(self, Self::State(_)),
        }
    }

    fn has_its_field(&self, packet: &Fields) -> bool {
        match self {
            Self::Interface(_) | Self::Mac(..) | Self::Llc => true,
            Self::Number(number, _) => packet.get(*number).is_some(),
            Self::Address(..) | Self::Fragment(_) => packet.dst.is_some(),
            Self::State(_) => packet.state.is_some(),
            Self::TcpFlags(_) => packet.tcp_flags.is_some(),
            Self::IcmpName(..) => packet.get(Number::IcmpType).is_some(),
            Self::Payload(_) => packet.payload.is_some(),
            Self::Except(_, negated) => negated.has_its_field(packet),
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
    /// Whether some packet could match this rule. xdpd refuses a rule that none could.
    pub fn can_match(&self) -> bool {
        toml::from_str::<xdpd_policy::Rule>(&self.toml()).unwrap().validate().is_ok()
    }

    fn toml(&self) -> String {
        let mut text = format!("name = {:?}\naction = {:?}\n", self.name, self.action);
        for (key, values) in self.conditions.iter().map(Condition::written) {
            match &values[..] {
                [only] if only.parse::<bool>().is_ok() => writeln!(text, "{key} = {only}").unwrap(),
                _ => writeln!(text, "{key} = {values:?}").unwrap(),
            }
        }
        text
    }

    /// The xdpctl arguments that add this rule.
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
    /// The entries of `runtime` that were added one by one. A load keeps these.
    pub added: BTreeSet<Block>,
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
    /// The rules that matched: those with `continue`, and then the one that decided.
    pub rules: Vec<&'a Rule>,
    /// Whether the packet has matched all the other fields of a rule with `state`. Only then is its
    /// state looked up, which may leave an entry in the table.
    pub has_asked_for_state: bool,
}

impl Policy {
    pub fn decide(&self, packet: &Fields) -> Decision<'_> {
        let is_blocked = self.block && packet.src.is_some_and(|src| self.sets["block"].holds(src));
        let mut has_asked_for_state = false;
        let matches = |rule: &&Rule| {
            let holds = |condition: &Condition| self.satisfies(packet, condition);
            let others_hold =
                rule.conditions.iter().all(|condition| condition.is_on_state() || holds(condition));
            has_asked_for_state |=
                others_hold && rule.conditions.iter().any(Condition::is_on_state);
            others_hold && rule.conditions.iter().all(holds)
        };
        let (matching, mut rules) =
            (self.runtime_rules.iter().chain(&self.file_rules).filter(matches), Vec::new());
        let (action, reason) = if is_blocked {
            ("drop", "block")
        } else if packet.malformed {
            (self.malformed, "malformed")
        } else if let Some(rule) =
            matching.inspect(|rule| rules.push(*rule)).find(|rule| rule.action != "continue")
        {
            (rule.action, "rule")
        } else {
            (self.default, "default")
        };
        let (action, reason) =
            if action == "reject" { ("drop", "reject") } else { (action, reason) };
        let action = if action == "drop" && packet.neighbor { self.neighbors } else { action };
        Decision { action, reason, rules, has_asked_for_state }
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
            Condition::Fragment("later") => packet.is_later_fragment,
            Condition::Fragment("first") => {
                packet.fragment == Some(true) && !packet.is_later_fragment
            }
            Condition::Fragment(wanted) => packet.fragment == wanted.parse().ok(),
            Condition::IcmpName(_, numbers) => {
                packet.get(Number::IcmpType).is_some_and(|icmp_type| {
                    numbers[usize::from(packet.get(Number::Proto) != Some(1))] == Some(icmp_type)
                })
            }
            Condition::State(states) => packet.state.is_some_and(|state| states.contains(&state)),
            Condition::Llc => {
                packet.get(Number::EtherType).is_some_and(|ether_type| ether_type < 0x600)
            }
            Condition::Payload(ways) => packet.payload.as_ref().is_some_and(|payload| {
                ways.iter().any(|all| all.iter().all(|pattern| pattern.is_in(payload)))
            }),
            Condition::Except(plain, negated) => {
                negated.has_its_field(packet)
                    && !self.satisfies(packet, negated)
                    && plain.as_ref().is_none_or(|plain| self.satisfies(packet, plain))
            }
        }
    }

    /// The config file, with the runtime rules added before the file's rules.
    pub fn toml_with_all_rules(&self) -> String {
        self.toml_with(self.runtime_rules.iter().chain(&self.file_rules))
    }

    /// The config file, without the runtime rules.
    pub fn toml(&self) -> String {
        self.toml_with(self.file_rules.iter())
    }

    fn toml_with<'a>(&self, rules: impl Iterator<Item = &'a Rule>) -> String {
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
        rules.for_each(|rule| write!(text, "[[rules]]\n{}", rule.toml()).unwrap());
        text
    }
}
