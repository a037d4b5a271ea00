//! Table-driven packet tests. Each case lists every counter and table entry that its packet
//! changes, and fails if anything else changes.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use xdpd_abi::flows::{self, Kind, Phase};
use xdpd_abi::ledger::Bucket;
use xdpd_abi::outcomes::Outcome;
use xdpd_lab::{Wire, array_contents};

use crate::rig::{PINS, Rig};

/// A kind of thing that a packet can add to a map, or remove from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    // The kinds of entry in the table of flows.
    Flow,
    Service,
    Request,
    Datagram,
    Handshake,
    SynAck,
    /// A token bucket that has been charged.
    Bucket,
    // Events that the programs send to the daemon.
    LogLine,
    Ban,
}

const KINDS: [(Kind, Entry); 6] = [
    (Kind::Flow, Entry::Flow),
    (Kind::Service, Entry::Service),
    (Kind::Request, Entry::Request),
    (Kind::Datagram, Entry::Datagram),
    (Kind::Handshake, Entry::Handshake),
    (Kind::SynAck, Entry::SynAck),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Count {
    /// By the outcome's name.
    Packets(String),
    Bytes(String),
    /// By the rule's name.
    RulePackets(String),
    RuleBytes(String),
    OverLimit(String),
    Entries(Entry),
}

type Counts = BTreeMap<Count, i64>;

pub struct Case {
    name: &'static str,
    frame: Vec<u8>,
    /// The expected XDP verdict. `None` for an outgoing frame.
    verdict: Option<u32>,
    changes: Counts,
}

/// A case in which `frame` arrives on eth0 and must be counted as `outcome`.
pub fn arrives(name: &'static str, frame: Vec<u8>, outcome: Outcome) -> Case {
    let (key, length) = (format!("{outcome:?}"), frame.len() as i64);
    let changes = [(Count::Packets(key.clone()), 1), (Count::Bytes(key), length)].into();
    Case { name, frame, verdict: Some(outcome.xdp_action()), changes }
}

/// A case in which `frame` is sent out of eth0, through the egress program.
pub fn leaves(name: &'static str, frame: Vec<u8>) -> Case {
    Case { name, frame, verdict: None, changes: Counts::new() }
}

impl Case {
    pub fn matching(mut self, rule: &str) -> Self {
        self.changes.insert(Count::RulePackets(rule.into()), 1);
        self.changes.insert(Count::RuleBytes(rule.into()), self.frame.len() as i64);
        self
    }

    pub fn over_limit_of(mut self, rule: &str) -> Self {
        self.changes.insert(Count::OverLimit(rule.into()), 1);
        self.matching(rule)
    }

    /// Expects `XDP_TX`: the rejected packet is answered with a TCP reset or an ICMP error.
    pub fn answered(self) -> Self {
        Self { verdict: Some(xdpd_lab::Program::TX), ..self }
    }

    pub fn adding(mut self, entry: Entry) -> Self {
        *self.changes.entry(Count::Entries(entry)).or_default() += 1;
        self
    }

    pub fn removing(mut self, entry: Entry) -> Self {
        *self.changes.entry(Count::Entries(entry)).or_default() -= 1;
        self
    }
}

impl Rig {
    /// Runs the cases in order.
    pub fn check(&self, cases: impl IntoIterator<Item = Case>) {
        let (program, wire) = (self.program(), Wire::open("eth0"));
        let reports = self.dataplane.view().reports();
        let mut events = reports.get().map(|reports| reports.reader().unwrap());
        let mut before = self.counts();
        for Case { name, frame, verdict, changes: expected } in cases {
            match verdict {
                Some(verdict) => assert_eq!(program.verdict(&frame), verdict, "{name}"),
                None => wire.send([frame]),
            }
            let mut changes = self.counts();
            for (key, count) in std::mem::replace(&mut before, changes.clone()) {
                *changes.entry(key).or_default() -= count;
            }
            for event in events.iter_mut().flat_map(|events| events.take(Duration::ZERO)) {
                let entry = if event.is_ban != 0 { Entry::Ban } else { Entry::LogLine };
                *changes.entry(Count::Entries(entry)).or_default() += 1;
            }
            changes.retain(|_, change| *change != 0);
            assert_eq!(changes, expected, "{name}");
        }
    }

    fn counts(&self) -> Counts {
        let (mut counts, ledger) = (Counts::new(), self.dataplane.view().ledger);
        for (outcome, traffic) in Outcome::ALL.iter().zip(self.outcomes()) {
            counts.insert(Count::Packets(format!("{outcome:?}")), traffic.packets as i64);
            counts.insert(Count::Bytes(format!("{outcome:?}")), traffic.bytes as i64);
        }
        for (name, slot) in self.rule_slots() {
            let traffic = ledger.rule_traffic.total(slot).unwrap();
            let limited = ledger.rule_limited.get().map_or(0, |counts| counts.total(slot).unwrap());
            counts.insert(Count::RulePackets(name.into()), traffic.packets as i64);
            counts.insert(Count::RuleBytes(name.into()), traffic.bytes as i64);
            counts.insert(Count::OverLimit(name.into()), limited as i64);
        }
        for entry in entries() {
            *counts.entry(Count::Entries(entry)).or_default() += 1;
        }
        counts
    }
}

/// Lists the entries of the pinned flow table and token buckets. Entries that have timed out are
/// included, so that the result does not depend on how fast the test runs.
fn entries() -> Vec<Entry> {
    let pin = |name: &str| Some(Path::new(PINS).join(name)).filter(|pin| pin.exists());
    let mut flows: Vec<flows::Entry> = pin("flows-1/table").map_or(vec![], array_contents);
    flows.truncate(flows::SECRET_LINE as usize * flows::WAYS);
    let buckets: Vec<Bucket> = pin("ledger-1/buckets").map_or(vec![], array_contents);
    let kind_of = |key: flows::Key| KINDS.iter().find(|(kind, _)| key.as_kind(*kind) == key);
    let in_use = flows.iter().filter(|entry| !entry.status.is(Phase::Expired));
    let drawn = buckets.iter().filter(|bucket| bucket.full_at != 0).map(|_| Entry::Bucket);
    in_use.map(|entry| kind_of(entry.key).unwrap().1).chain(drawn).collect()
}
