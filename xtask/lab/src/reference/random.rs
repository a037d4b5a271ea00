//! Random policies and frames. Values cluster, so that rules overlap and frames hit their edges.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use crate::frame::{
    AUTHENTICATION, DESTINATION_OPTIONS, HOP_BY_HOP, ICMP, ICMPV6, Packet, ROUTING, SCTP, TCP, UDP,
};
use fastrand::Rng;

use super::fields::{Number, State};
use super::policy::{
    Block, Condition, Pattern, Policy, Rule, Set, Side, address_from_bits, bits, width,
};

const ACTIONS: [&str; 7] = ["pass", "drop", "drop", "pass", "tx", "cpu:both", "forward:out"];
const ICMP_NAMES: [(&str, [Option<u16>; 2]); 3] = [
    ("echo-request", [Some(8), Some(128)]),
    ("echo-reply", [Some(0), Some(129)]),
    ("redirect", [Some(5), Some(137)]),
];
const FRAGMENTS: [&str; 4] = ["true", "false", "first", "later"];
const MAX_CONTINUE_RULES: usize = 64;
const PROTOCOLS: [u8; 10] = [TCP, TCP, UDP, UDP, SCTP, ICMP, ICMPV6, ICMPV6, 47, 255];
const ETHER_TYPES: [u16; 8] = [0x0800, 0x0800, 0x86DD, 0x86DD, 0x0806, 0x8809, 0x88CC, 0xFFFF];
const AROUND_LLC: [u16; 4] = [0, 46, 0x5FF, 0x600];
const ICMP_TYPES: [u8; 11] = [0, 8, 129, 130, 132, 133, 135, 137, 138, 143, 255];
const PORTS: [u16; 9] = [0, 53, 80, 255, 256, 443, 1023, 40000, 65535];
/// Counts of the kinds of condition in `Random::condition`. The common kinds come first: addresses,
/// protocol and ports. The others each need a feature switch.
const COMMON_KINDS: usize = 5;
const KINDS: usize = 20;

pub struct Random {
    pub rng: Rng,
    /// All generated addresses are near one of these.
    pub anchors: Vec<IpAddr>,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let fixed = ["0.0.0.0", "255.255.255.255", "::", "fe80::1", "ff02::1"];
        let mut anchors: Vec<IpAddr> = fixed.map(|text| text.parse().unwrap()).into();
        for _ in 0..4 {
            anchors.push(Ipv4Addr::from_bits(rng.u32(..)).into());
            anchors.push(Ipv6Addr::from_bits(rng.u128(..)).into());
        }
        Self { rng, anchors }
    }

    pub fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())].clone()
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub fn several<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(1..=most)).map(|_| make(self)).collect()
    }

    fn address(&mut self) -> IpAddr {
        let anchor = self.anchors[self.rng.usize(..self.anchors.len())];
        let changed = self.rng.u32(..=width(anchor));
        address_from_bits(
            anchor,
            bits(anchor) ^ self.rng.u128(..).checked_shr(128 - changed).unwrap_or(0),
        )
    }

    /// A random prefix. Most are long, so that even a large set leaves some addresses out.
    pub fn prefix(&mut self) -> Block {
        let address = self.address();
        let full = width(address);
        let length = match self.rng.u32(..100) {
            0 => self.rng.u32(..8),
            1..30 => full,
            30..50 => self.rng.u32(1..=full / 8) * 8,
            _ => self.rng.u32(8..=full).max(self.rng.u32(8..=full)),
        };
        Block::prefix(address, length)
    }

    fn block(&mut self) -> Block {
        let prefix = self.prefix();
        if !self.one_in(6) {
            return prefix;
        }
        let (one, other) = (self.inside(prefix), self.inside(prefix));
        Block(one.min(other), one.max(other))
    }

    fn inside(&mut self, Block(first, last): Block) -> IpAddr {
        address_from_bits(first, self.rng.u128(bits(first)..=bits(last)))
    }

    /// An address in the block or just outside it.
    pub fn around(&mut self, block: Block) -> IpAddr {
        let (first, last, inside) = (bits(block.0), bits(block.1), bits(self.inside(block)));
        let edges = [first.wrapping_sub(1), first, inside, inside, last, last.wrapping_add(1)];
        address_from_bits(block.0, self.pick(&edges))
    }

    fn spans(&mut self, number: Number, usual: &[u16], most: u16) -> Condition {
        let span = |random: &mut Self| {
            let first = if random.one_in(3) { random.rng.u16(..=most) } else { random.pick(usual) };
            let extra = random.pick(&[0, 0, 0, 1, 20, most / 8]);
            first..=first.saturating_add(extra).min(most)
        };
        Condition::Number(number, self.several(3, span))
    }

    fn mac(&mut self) -> [u8; 6] {
        let mut mac = [2, 0, 0, 0, 0, 1];
        mac[self.rng.usize(..6)] ^= self.pick(&[0, 1, 0x80]);
        mac
    }

    fn addresses(&mut self, side: Side, sets: &[String]) -> Condition {
        let (mut blocks, mut named) = (self.several(3, Self::block), Vec::new());
        if !sets.is_empty() && self.one_in(3) {
            named = self.several(2, |random| random.pick(sets));
            blocks.truncate(self.rng.usize(..2));
        }
        Condition::Address(side, blocks, named)
    }

    fn payload(&mut self) -> Condition {
        let byte =
            |random: &mut Self| (random.pick(&[0, 0xFF, 0x54]), random.pick(&[0xFF, 0xFF, 0x0F]));
        let pattern = |random: &mut Self| {
            let length = random.pick(&[1, 1, 4, 9, 32]);
            Pattern {
                offset: random.pick(&[0, 0, 1, 7, 39, 5000]),
                bytes: (0..length).map(|_| byte(random)).collect(),
            }
        };
        Condition::Payload(self.several(2, |random| random.several(2, pattern)))
    }

    /// A random condition of one kind. `None` if it could never match `proto`, so that xdpd would
    /// refuse it.
    fn condition(&mut self, kind: usize, proto: Option<u8>, sets: &[String]) -> Option<Condition> {
        let allows = |wanted: &[u8]| proto.is_none_or(|proto| wanted.contains(&proto));
        let is_icmp = proto.is_some() && allows(&[ICMP, ICMPV6]);
        let only = |value: u16| value..=value;
        Some(match kind {
            0 => self.addresses(Side::Src, sets),
            1 => self.addresses(Side::Dst, sets),
            2 => {
                let protocols = [proto?, self.pick(&[proto?, UDP])];
                Condition::Number(Number::Proto, protocols.map(|proto| only(proto.into())).into())
            }
            3 if allows(&[TCP, UDP, SCTP]) => self.spans(Number::Sport, &PORTS, 65535),
            4 if allows(&[TCP, UDP, SCTP]) => self.spans(Number::Dport, &PORTS, 65535),
            5 if allows(&[TCP]) => Condition::TcpFlags(self.several(2, |random| {
                let (mask, value) = (1 << random.rng.u8(..8) | 2, random.rng.u8(..));
                (mask & value, mask & !value)
            })),
            6 if is_icmp && self.rng.bool() => {
                let (name, numbers) = self.pick(&ICMP_NAMES);
                Condition::IcmpName(name, numbers)
            }
            6 if is_icmp => self.spans(Number::IcmpType, &ICMP_TYPES.map(u16::from), 255),
            7 => self.spans(Number::Length, &[0, 28, 48, 60, 100, 255], 65535),
            8 => self.spans(Number::HopLimit, &[0, 1, 64, 255], 255),
            9 => Condition::Fragment(self.pick(&FRAGMENTS)),
            10 => self.spans(Number::Vlan, &[0, 5, 255, 4095], 4095),
            11 if self.one_in(5) => Condition::Llc,
            11 => Condition::Number(Number::EtherType, vec![only(self.pick(&ETHER_TYPES))]),
            12 => Condition::Mac(Side::Src, self.several(3, Self::mac)),
            13 => Condition::Mac(Side::Dst, self.several(3, Self::mac)),
            14 => self.spans(Number::RxQueue, &[0, 0, 1], 65535),
            15 => Condition::Interface(self.pick(&["eth0", "eth0", "eth1"])),
            16 => self.spans(Number::Dscp, &[0, 1, 46, 63], 63),
            17 if allows(&[TCP]) => self.spans(Number::TcpWindow, &[0, 255, 256, 65535], 65535),
            18 if is_icmp => self.spans(Number::IcmpCode, &[0, 3, 255], 255),
            19 if allows(&[TCP, UDP, ICMP, ICMPV6]) => self.payload(),
            _ => return None,
        })
    }

    /// Random conditions of up to `most` of the `kinds`. About one in `negations` gets values with
    /// `!`.
    fn conditions(
        &mut self,
        kinds: &[usize],
        most: usize,
        negations: u32,
        sets: &[String],
    ) -> Vec<Condition> {
        let count = self.rng.usize(most.div_ceil(2)..=most);
        let mut kinds = self.rng.choose_multiple(kinds.iter().copied(), count);
        kinds.sort();
        let proto = kinds.contains(&2).then(|| self.pick(&PROTOCOLS));
        let conditions = kinds.into_iter().filter_map(|kind| {
            let plain = self.condition(kind, proto, sets)?;
            if matches!(plain, Condition::TcpFlags(_)) || !self.one_in(negations) {
                return Some(plain);
            }
            let proto = if kind == 2 { Some(self.pick(&PROTOCOLS)) } else { proto };
            let negated = self.condition(kind, proto, sets)?;
            Some(Condition::Except(self.rng.bool().then(|| plain.into()), negated.into()))
        });
        conditions.collect()
    }

    fn set(&mut self) -> Set {
        let (entries, excluded) = (self.pick(&[0, 1, 5, 40, 300]), self.pick(&[0, 0, 1, 6]));
        Set {
            file: (0..entries).map(|_| self.block()).collect(),
            exclude: (0..excluded).map(|_| self.block()).collect(),
            ..Set::default()
        }
    }

    /// A random policy. It uses only some features, since the program is specialised for each
    /// combination.
    pub fn policy(&mut self, rules: usize) -> Policy {
        let actions = &ACTIONS[..self.pick(&[2, 5, 7, 7])];
        let mut policy = Policy {
            default: self.pick(actions),
            malformed: if self.rng.bool() { "drop" } else { self.pick(actions) },
            neighbors: self.pick(actions),
            block: !self.one_in(5),
            ..Policy::default()
        };
        let mut block = self.set();
        block.file.truncate(5);
        policy.sets.insert("block".into(), block);
        for number in 0..self.pick(&[0, 1, 3, 12]) {
            policy.sets.insert(format!("s{number}"), self.set());
        }
        let sets: Vec<String> = policy.sets.keys().cloned().collect();
        let kinds = self.pick(&[COMMON_KINDS, KINDS, KINDS]);
        let kinds: Vec<usize> = (0..kinds).filter(|_| !self.one_in(6)).collect();
        // In a long list, broad rules would leave nothing for the later ones.
        let most = if rules > 20 { 7 } else { 3 };
        let (negations, is_inspected) = (self.pick(&[u32::MAX, 3, 8]), !self.one_in(3));
        if is_inspected && self.one_in(4) {
            policy.default = "reject";
        }
        let mut continuing = 0;
        while policy.file_rules.len() < rules {
            let goes_on = is_inspected && continuing < MAX_CONTINUE_RULES && self.one_in(5);
            let rule = Rule {
                name: format!("r{}", policy.file_rules.len()),
                conditions: self.conditions(
                    &kinds,
                    if goes_on { 2 } else { most },
                    negations,
                    &sets,
                ),
                action: match is_inspected && self.one_in(8) {
                    _ if goes_on => "continue",
                    true => "reject",
                    false => self.pick(actions),
                },
            };
            if rule.can_match() {
                continuing += usize::from(goes_on);
                policy.file_rules.push(rule);
            }
        }
        policy.runtime_rules = policy.file_rules.drain(..self.rng.usize(..3).min(rules)).collect();
        policy
    }

    /// A policy in which about every other rule also has `state`.
    pub fn policy_with_state(&mut self, rules: usize) -> Policy {
        let mut policy = self.policy(rules);
        for rule in policy.runtime_rules.iter_mut().chain(&mut policy.file_rules) {
            let count = self.rng.usize(1..State::ALL.len());
            let states = Condition::State(self.rng.choose_multiple(State::ALL, count));
            let mut changed = rule.clone();
            changed.conditions.truncate(self.rng.usize(..4));
            changed.conditions.push(if self.one_in(4) {
                Condition::Except(None, states.into())
            } else {
                states
            });
            if self.rng.bool() && changed.can_match() {
                *rule = changed;
            }
        }
        policy
    }

    fn packet(&mut self) -> Packet {
        let tags = self.pick(&[0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 4, 5]);
        let extensions = self.pick(&[0, 0, 0, 0, 0, 1, 1, 2, 3, 7, 8, 9]);
        let kinds = [HOP_BY_HOP, ROUTING, AUTHENTICATION, DESTINATION_OPTIONS];
        let fragments = [(0, false), (0, true), (1, false), (0x1FFF, true)];
        Packet {
            src_mac: self.mac(),
            dst_mac: self.mac(),
            tags: (0..tags).map(|_| (self.pick(&[0x8100, 0x88A8]), self.rng.u16(..))).collect(),
            src: self.address(),
            dst: self.address(),
            traffic_class: self.pick(&[0, 3, 4, 0xB8, 0xFF]),
            window: self.pick(&[0, 255, 256, 65535]),
            icmp_code: self.pick(&[0, 3, 255]),
            hop_limit: self.pick(&[0, 1, 64, 254, 255, 255]),
            options: self.pick(&[0, 0, 0, 1, 10]),
            extensions: (0..extensions).map(|_| (self.pick(&kinds), self.rng.u16(1..4))).collect(),
            fragment: self.one_in(6).then(|| self.pick(&fragments)),
            proto: self.pick(&PROTOCOLS),
            sport: self.pick(&PORTS),
            dport: self.rng.u16(..),
            flags: if self.rng.bool() { self.pick(&ICMP_TYPES) } else { self.rng.u8(..) },
            payload: (0..self.pick(&[0, 0, 8, 40])).map(|_| self.rng.u8(..)).collect(),
            ..Packet::default()
        }
    }

    /// A value in one of the ranges, or occasionally just outside.
    fn near(&mut self, ranges: &[RangeInclusive<u16>]) -> u16 {
        let (first, last) = self.pick(ranges).into_inner();
        let values = match self.one_in(8) {
            true => [first.wrapping_sub(1), last.wrapping_add(1), 0],
            false => [first, last, self.rng.u16(first..=last)],
        };
        self.pick(&values)
    }

    /// Changes the packet so that it matches a condition, or narrowly misses it.
    fn aim(&mut self, packet: &mut Packet, condition: &Condition, policy: &Policy) {
        match condition {
            Condition::Number(number, ranges) => {
                let value = self.near(ranges);
                match number {
                    Number::Proto => packet.proto = value as u8,
                    Number::Sport => packet.sport = value,
                    Number::Dport => packet.dport = value,
                    Number::IcmpType => packet.flags = value as u8,
                    Number::IcmpCode => packet.icmp_code = value as u8,
                    Number::TcpWindow => packet.window = value,
                    Number::Dscp => packet.traffic_class = (value as u8) << 2 | self.rng.u8(..4),
                    Number::HopLimit => packet.hop_limit = value as u8,
                    Number::Vlan => packet.tags = vec![(0x8100, value | self.rng.u16(..16) << 12)],
                    Number::Length => {
                        packet.payload = vec![0; usize::from(value.min(9000).saturating_sub(28))]
                    }
                    Number::EtherType | Number::RxQueue => {}
                }
            }
            Condition::Address(side, blocks, sets) => {
                let sets = sets.iter().map(|name| &policy.sets[name]);
                let of_sets = sets.flat_map(|set| set.entries().chain(&set.exclude));
                let blocks: Vec<&Block> = blocks.iter().chain(of_sets).collect();
                if let Some(&block) = self.rng.choice(blocks) {
                    *[&mut packet.src, &mut packet.dst][*side as usize] = self.around(block);
                    if *side == Side::Dst && width(packet.src) != width(packet.dst) {
                        packet.src = address_from_bits(packet.dst, bits(packet.src));
                    }
                }
            }
            Condition::Mac(Side::Src, macs) => packet.src_mac = self.pick(macs),
            Condition::Mac(Side::Dst, macs) => packet.dst_mac = self.pick(macs),
            Condition::TcpFlags(ways) => {
                let (set, clear) = self.pick(ways);
                (packet.proto, packet.flags) = (TCP, (packet.flags | set) & !clear);
            }
            Condition::Fragment("false")
            | Condition::Interface(_)
            | Condition::Llc
            | Condition::State(_) => {}
            Condition::Fragment(_) => packet.fragment = Some((self.rng.u16(..2), true)),
            Condition::IcmpName(_, numbers) => packet.flags = self.pick(numbers).unwrap_or(0) as u8,
            Condition::Payload(ways) => {
                for Pattern { offset, bytes } in self.pick(ways) {
                    packet.payload.resize(packet.payload.len().max(offset + bytes.len()), 0);
                    for (place, (byte, mask)) in packet.payload[offset..].iter_mut().zip(bytes) {
                        *place = byte & mask | self.rng.u8(..) & !mask;
                    }
                }
                if self.one_in(5) {
                    packet.payload.pop();
                }
            }
            Condition::Except(Some(plain), _) if !self.one_in(3) => self.aim(packet, plain, policy),
            Condition::Except(_, negated) if self.rng.bool() => self.aim(packet, negated, policy),
            Condition::Except(..) => {}
        }
    }

    /// A random frame, usually aimed at one rule or at the bans. Some are not IP, some are padded,
    /// and some are corrupted.
    pub fn frame(&mut self, policy: &Policy) -> Vec<u8> {
        let mut packet = self.packet();
        let rules = self.pick(&[&policy.runtime_rules, &policy.file_rules, &policy.file_rules]);
        if self.one_in(10) {
            let banned = Condition::Address(Side::Src, Vec::new(), vec!["block".into()]);
            self.aim(&mut packet, &banned, policy);
        } else if let Some(rule) = self.rng.choice(rules) {
            rule.conditions.iter().for_each(|condition| self.aim(&mut packet, condition, policy));
        }
        packet.dst = address_from_bits(packet.src, bits(packet.dst));
        let mut frame = match self.one_in(12) {
            true => {
                packet.ethernet(self.pick(&[&ETHER_TYPES[..], &AROUND_LLC].concat()), &packet.ip())
            }
            false => packet.bytes(),
        };
        if self.one_in(4) {
            frame.resize(frame.len() + self.rng.usize(..30), 0);
        }
        if self.one_in(6) {
            let (position, any) = (self.rng.usize(12..frame.len().min(90)), self.rng.u8(..));
            frame[position] = self.pick(&[0, any, any, frame[position].wrapping_sub(1)]);
        }
        frame
    }
}
