//! Compares each frame's verdict with the model's, and then every counter by action, reason and rule.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::{self, PcapNgReader};

use super::fields::Fields;
use super::policy::{Decision, Policy};
use crate::Program;

/// The keys are `packets ACTION`, `bytes ACTION`, `drops REASON`, `redirects TARGET`,
/// `rule packets NAME` and `rule bytes NAME`.
pub type Counters = BTreeMap<String, u64>;

pub struct Comparison<'a> {
    policy: &'a Policy,
    program: Program,
    before: Counters,
    expected: Counters,
}

impl<'a> Comparison<'a> {
    pub fn start(policy: &'a Policy, program: Program, counters: Counters) -> Self {
        Self { policy, program, expected: counters.clone(), before: counters }
    }

    /// Runs a frame through the program, checks its verdict, and returns what the model has decided.
    pub fn check(&mut self, frame: &[u8], fields: &Fields) -> Decision<'a> {
        let decision = self.policy.decide(fields);
        let (verdict, action) = match decision.action {
            "pass" => (Program::PASS, "pass"),
            "drop" => (Program::DROP, "drop"),
            "tx" => (Program::TX, "tx"),
            _ => (Program::REDIRECT, "redirect"),
        };
        // Other tests check which rejected packets get an answer.
        let is_rejected = (action, decision.reason) == ("drop", "reject");
        let found = match self.program.verdict(frame) {
            Program::TX if is_rejected => Program::DROP,
            found => found,
        };
        assert_eq!(found, verdict, "{decision:?}\n{fields:?}\n{frame:02x?}");

        let mut add = |key: String, count| *self.expected.entry(key).or_default() += count as u64;
        add(format!("packets {action}"), 1);
        add(format!("bytes {action}"), frame.len());
        if action == "drop" {
            add(format!("drops {}", decision.reason), 1);
        }
        if let Some((target, _)) = decision.action.split_once(':') {
            add(format!("redirects {target}"), 1);
        }
        for rule in &decision.rules {
            add(format!("rule packets {}", rule.name), 1);
            add(format!("rule bytes {}", rule.name), frame.len());
        }
        decision
    }

    /// Checks the counters. Returns how many rules have matched some frame.
    pub fn finish(self, found: &Counters) -> usize {
        for (key, count) in &self.expected {
            assert_eq!(found.get(key), Some(count), "{key}");
        }
        let has_matched = |key: &&String| found[*key] > self.before[*key];
        found.keys().filter(|key| key.starts_with("rule packets")).filter(has_matched).count()
    }
}

pub fn read_capture(path: &Path) -> Vec<Vec<u8>> {
    let (bytes, mut frames) = (fs::read(path).unwrap(), Vec::new());
    if let Ok(mut reader) = PcapReader::new(&bytes[..]) {
        while let Some(packet) = reader.next_raw_packet() {
            frames.push(packet.unwrap().data.to_vec());
        }
    } else {
        let mut reader = PcapNgReader::new(&bytes[..]).unwrap();
        while let Some(block) = reader.next_block() {
            if let pcapng::Block::EnhancedPacket(packet) = block.unwrap().0 {
                frames.push(packet.data.to_vec());
            }
        }
    }
    assert!(!frames.is_empty(), "{path:?} holds no frames");
    frames
}
