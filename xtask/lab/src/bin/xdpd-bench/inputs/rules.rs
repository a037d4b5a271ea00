//! ClassBench rule sets, with packets drawn from their rules.

use std::net::{IpAddr, Ipv4Addr};

use xdpd_lab::classbench::{self, Rule};
use xdpd_lab::frame::{Packet, SCTP, TCP, UDP};

use super::workload::{FEW, Flow, Workload, drop_if};

pub const SETS: [&str; 2] = ["acl1_10k", "fw1_10k"];

/// Every other rule drops, so that a wrong match shows in the verdicts.
pub fn policy(rules: &[Rule]) -> String {
    classbench::toml(rules, |position| ["drop", "pass"][position % 2])
}

pub fn packets(rules: &[Rule]) -> Vec<Packet> {
    classbench::packets(rules, FEW, 7)
}

/// Draws packets from the rules, and finds each expected verdict by trying the rules one by one.
pub fn workload(rules: &[Rule]) -> Workload {
    Workload::ipv4(packets(rules).iter().map(|packet| {
        let flow = flow_of(packet);
        let first = rules.iter().position(|rule| matches(rule, &flow));
        (flow, drop_if(first.expect("a packet matches the rule it was drawn from") % 2 == 0))
    }))
}

pub fn flow_of(packet: &Packet) -> Flow {
    let (IpAddr::V4(src), IpAddr::V4(dst)) = (packet.src, packet.dst) else {
        unreachable!("ClassBench rules are IPv4");
    };
    let Packet { proto, sport, dport, flags, .. } = *packet;
    Flow { src: src.into(), dst: dst.into(), proto, sport, dport, flags }
}

pub fn matches(rule: &Rule, flow: &Flow) -> bool {
    let within = |(network, length): (Ipv4Addr, u8), address: u32| {
        u64::from(network.to_bits() ^ address) >> (32 - length) == 0
    };
    let ports = || match flow.proto {
        TCP | UDP | SCTP => rule.sport.contains(&flow.sport) && rule.dport.contains(&flow.dport),
        _ => [&rule.sport, &rule.dport] == [&classbench::ANY_PORT; 2],
    };
    (within(rule.src, flow.src) & within(rule.dst, flow.dst))
        && rule.proto.is_none_or(|proto| proto == flow.proto)
        && ports()
        && flow.flags & (rule.flags.0 | rule.flags.1) == rule.flags.0
}

/// Returns the two public rule sets, and a generated one with short prefixes.
pub fn families() -> [(&'static str, Vec<Rule>); 3] {
    let [acl, firewall] = SETS.map(|name| (name, classbench::load(name)));
    [acl, firewall, ("with short prefixes", classbench::with_short_prefixes())]
}

/// Picks `count` rules, evenly spaced over a set.
pub fn sample(all: &[Rule], count: usize) -> Vec<Rule> {
    let count = count.min(all.len());
    (0..count).map(|number| all[number * all.len() / count].clone()).collect()
}
