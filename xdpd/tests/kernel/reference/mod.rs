//! Compares the real bytecode with a plain first-match reference: each frame's verdict, and then
//! every counter by action, reason and rule.

mod fields;
mod policy;
mod random;
mod skb;

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::{self, PcapNgReader};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, classbench, scaled, test_data};

use crate::testbed::Testbed;
use fields::{Fields, Number};
use policy::{Block, Condition, Policy, Rule, Side};
use random::Random;

type Counters = BTreeMap<String, u64>;

struct Rig {
    bed: Testbed,
}

impl Rig {
    fn new() -> Self {
        Self { bed: Testbed::new(2, "") }
    }

    fn install(&self, policy: &Policy) {
        self.bed.ctl("reset");
        self.bed.reload(&policy.toml());
        for rule in &policy.runtime_rules {
            self.bed.ctl(&rule.command());
        }
    }

    fn counters(&self) -> Counters {
        let stats = self.bed.stats();
        let eth0 = stats.interfaces.into_iter().find(|it| it.name == "eth0").unwrap();
        let mut all = Counters::new();
        for (kind, counters) in [
            ("packets", eth0.packets),
            ("bytes", eth0.bytes),
            ("drops", eth0.drops),
            ("redirects", eth0.redirects),
        ] {
            all.extend(counters.into_iter().map(|(key, count)| (format!("{kind} {key}"), count)));
        }
        for rule in stats.rules {
            all.insert(format!("rule packets {}", rule.name), rule.packets);
            all.insert(format!("rule bytes {}", rule.name), rule.bytes);
        }
        all
    }

    /// Returns how many rules were the first match of some frame.
    fn compare(&self, policy: &Policy, frames: impl IntoIterator<Item = Vec<u8>>) -> usize {
        let (program, before) = (self.bed.program("eth0"), self.counters());
        let mut expected = before.clone();
        for frame in frames {
            let fields = Fields::of(&frame);
            let decision = policy.decide(&fields);
            let (verdict, action) = match decision.action {
                "pass" => (Program::PASS, "pass"),
                "drop" => (Program::DROP, "drop"),
                "tx" => (Program::TX, "tx"),
                _ => (Program::REDIRECT, "redirect"),
            };
            // Which rejected packets get an answer has tests of its own.
            let is_rejected = (action, decision.reason) == ("drop", "reject");
            let found =
                Some(program.verdict(&frame)).filter(|&it| !is_rejected || it != Program::TX);
            assert_eq!(
                found.unwrap_or(Program::DROP),
                verdict,
                "{decision:?}\n{fields:?}\n{frame:02x?}"
            );

            let mut add = |key: String, count| *expected.entry(key).or_default() += count as u64;
            add(format!("packets {action}"), 1);
            add(format!("bytes {action}"), frame.len());
            if action == "drop" {
                add(format!("drops {}", decision.reason), 1);
            }
            if let Some((target, _)) = decision.action.split_once(':') {
                add(format!("redirects {target}"), 1);
            }
            for rule in decision.rules {
                add(format!("rule packets {}", rule.name), 1);
                add(format!("rule bytes {}", rule.name), frame.len());
            }
        }
        let found = self.counters();
        for (key, count) in &expected {
            assert_eq!(found.get(key), Some(count), "{key}");
        }
        found
            .keys()
            .filter(|&key| key.starts_with("rule packets") && found[key] > before[key])
            .count()
    }

    /// Changes one set in the daemon and in the reference, and returns the prefixes concerned.
    fn edit(&self, policy: &mut Policy, random: &mut Random) -> Vec<Block> {
        let (name, set) = random.rng.choice(&mut policy.sets).unwrap();
        let words = |all: &[Block]| all.iter().map(|it| format!("{it}\n")).collect::<String>();
        let most = random.pick(&[1, 1, 4, 60]);
        let mut prefixes = random.several(most, Random::prefix);
        match random.rng.u32(..8) {
            0 => {
                self.bed.lab.write("list", words(&prefixes));
                self.bed.ctl(&format!("set load {name} list --force"));
                let loaded = prefixes.iter().chain(&set.added).copied().collect();
                prefixes.extend(std::mem::replace(&mut set.runtime, loaded));
            }
            1..4 if !set.runtime.is_empty() => {
                prefixes = random.rng.choose_multiple(set.runtime.iter().copied(), most);
                set.runtime.retain(|entry| !prefixes.contains(entry));
                set.added.retain(|entry| !prefixes.contains(entry));
                let ran = self.bed.try_ctl(&format!("set del {name} {}", words(&prefixes)));
                assert!(ran.status == 0 || ran.stderr.contains("is still in set"), "{ran:?}");
            }
            _ => match self.bed.try_ctl(&format!("set add {name} --force {}", words(&prefixes))) {
                ran if ran.status == 0 => {
                    set.runtime.extend(&prefixes);
                    set.added.extend(&prefixes);
                }
                ran => drop(ran.ends(1, &["in its exclude"])),
            },
        }
        prefixes
    }
}

/// The frame at every length that the kernel will run.
fn cuts(frame: Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    (14..=frame.len()).map(move |length| frame[..length].to_vec())
}

/// The same with the IP header's length cut to match, so that only the inner headers are cut off.
fn consistent_cuts(frame: Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    cuts(frame).filter_map(|mut cut| {
        let (position, uncounted) = match cut[12..14] {
            [0x08, 0x00] => (16, 14),
            [0x86, 0xDD] => (18, 54),
            _ => return None,
        };
        let length = cut.len().checked_sub(uncounted)? as u16;
        cut.get_mut(position..position + 2)?.copy_from_slice(&length.to_be_bytes());
        Some(cut)
    })
}

/// `XDPD_SEED` starts a different run, or repeats a failed policy first.
#[also_on(arm64)]
#[test]
fn random_policies_edits_and_frames() {
    const RULE_COUNTS: [usize; 10] = [6, 65, 1, 64, 300, 0, 20, 2100, 63, 129];
    let first: u64 = env::var("XDPD_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (rig, mut rules, mut matched) = (Rig::new(), 0, 0);
    for seed in first..first + scaled(20, 2) {
        println!("seed {seed}");
        let (mut random, count) = (Random::new(seed), RULE_COUNTS[seed as usize % 10]);
        let mut policy = random.policy(count);
        rig.install(&policy);
        rules += count;
        matched += rig.compare(&policy, (0..scaled(5000, 500)).map(|_| random.frame(&policy)));

        let whole = (0..scaled(30, 5)).map(|_| random.frame(&policy)).filter(|it| it.len() < 400);
        rig.compare(&policy, whole.flat_map(|it| cuts(it.clone()).chain(consistent_cuts(it))));

        for _ in 0..scaled(8, 3) {
            let mut frames = Vec::new();
            for prefix in rig.edit(&mut policy, &mut random).repeat(4) {
                let (src, dst) = (random.around(prefix), random.around(prefix));
                frames.push(Packet { src, dst, ..Packet::default() }.bytes());
            }
            frames.extend((0..200).map(|_| random.frame(&policy)));
            rig.compare(&policy, frames);
        }
    }
    println!("{matched} of {rules} rules were a first match");
    assert!(matched * 20 > rules, "the frames reach too few rules to prove much");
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

/// A rule that spells out all that the reference reads in a frame.
fn portrait(number: usize, fields: &Fields) -> Rule {
    use Number::*;
    let numbers = [Proto, Sport, Dport, IcmpType, Length, HopLimit, Vlan, EtherType].into_iter();
    let known = numbers.filter_map(|number| Some((number, fields.get(number)?)));
    let mut conditions: Vec<Condition> = known
        .filter(|&(number, value)| number != EtherType || value >= 0x600)
        .map(|(number, value)| Condition::Number(number, vec![value..=value]))
        .collect();
    for (side, mac, address) in
        [(Side::Src, fields.src_mac, fields.src), (Side::Dst, fields.dst_mac, fields.dst)]
    {
        conditions.push(Condition::Mac(side, vec![mac]));
        conditions.extend(address.map(|it| Condition::Address(side, vec![Block(it, it)], vec![])));
    }
    conditions.extend(fields.tcp_flags.map(|flags| Condition::TcpFlags(vec![(flags, !flags)])));
    conditions
        .extend(fields.fragment.map(|it| Condition::Fragment(if it { "true" } else { "false" })));
    Rule { name: format!("r{number}"), conditions, action: ["drop", "tx"][number % 2] }
}

#[also_on(arm64)]
#[test]
fn captures() {
    let (rig, mut random) = (Rig::new(), Random::new(1));
    let frames: Vec<Vec<u8>> = match test_data("pcaps") {
        Some(dir) => {
            let mut paths: Vec<_> =
                fs::read_dir(dir).unwrap().map(|it| it.unwrap().path()).collect();
            paths.sort();
            paths.iter().flat_map(|path| read_capture(path)).collect()
        }
        None => (0..300).map(|_| random.frame(&Policy::default())).collect(),
    };
    let parsed: Vec<Fields> = frames.iter().map(|frame| Fields::of(frame)).collect();
    let rules = parsed.iter().filter(|it| !it.malformed).enumerate().map(|(n, it)| portrait(n, it));
    let portraits = Policy { file_rules: rules.collect(), ..Policy::default() };
    random.anchors = parsed.iter().flat_map(|it| [it.src, it.dst]).flatten().collect();

    for policy in [portraits, random.policy(15), random.policy(200)] {
        rig.install(&policy);
        let matched = rig.compare(&policy, frames.clone());
        println!("{} frames matched {matched} rules", frames.len());
        let sample = frames.iter().step_by(scaled(1, 20)).cloned();
        rig.compare(
            &policy,
            sample.flat_map(|it| cuts(it.clone()).take(120).chain(consistent_cuts(it).take(80))),
        );
    }
}

#[also_on(arm64)]
#[test]
fn classbench_sets() {
    let (rig, action) = (Rig::new(), |position: usize| ["drop", "pass", "tx"][position % 3]);
    let public = ["acl1_1k", "fw1_1k", "acl1_10k", "fw1_10k"].map(|it| (it, classbench::load(it)));
    let generated = ("short prefixes", classbench::with_short_prefixes());
    for (name, rules) in public.into_iter().chain([generated]).take(scaled(5, 2)) {
        rig.bed.reload(&format!("[interfaces.eth0]\n{}", classbench::toml(&rules, action)));
        let file_rules = rules.iter().enumerate().map(|(position, rule)| {
            let prefixes =
                [(Side::Src, rule.src), (Side::Dst, rule.dst)].map(|(side, (at, length))| {
                    Condition::Address(side, vec![Block::prefix(at.into(), length.into())], vec![])
                });
            let mut conditions = Vec::from(prefixes);
            for (number, ports) in [(Number::Sport, &rule.sport), (Number::Dport, &rule.dport)] {
                if *ports != classbench::ANY_PORT {
                    conditions.push(Condition::Number(number, vec![ports.clone()]));
                }
            }
            let proto = rule.proto.map(u16::from);
            conditions.extend(proto.map(|it| Condition::Number(Number::Proto, vec![it..=it])));
            conditions
                .extend((rule.flags != (0, 0)).then(|| Condition::TcpFlags(vec![rule.flags])));
            Rule { name: format!("r{position}"), conditions, action: action(position) }
        });
        let policy = Policy { file_rules: file_rules.collect(), ..Policy::default() };
        let packets = classbench::packets(&rules, scaled(10_000, 1000), 1);
        let matched = rig.compare(&policy, packets.iter().map(Packet::bytes));
        println!("{name}: {matched} of {} rules were a first match", rules.len());
        assert!(matched > rules.len() / 10);
    }
}
