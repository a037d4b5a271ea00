//! Compares the real bytecode, and the user-space matcher in `policy`, with the reference model in
//! `xdpd_lab::reference`.

use std::{env, fs};

use xdpd_abi::inspection::State;
use xdpd_abi::outcomes::{Detail, Outcome, Verdict};
use xdpd_dataplane::TestRun;
use xdpd_lab::frame::Packet;
use xdpd_lab::reference::{
    Block, Comparison, Condition, Counters, Decision, Fields, Number, Policy, Random, Rule, Side,
    read_capture,
};
use xdpd_lab::{classbench, scaled, test_data};
use xdpd_policy::{Holder, ParsedPacket};

use crate::rig::{Rig, prefixes};

/// A comparison of many frames under one policy.
pub struct Run<'a> {
    rig: &'a Rig,
    comparison: Comparison<'a>,
    /// Runs the datapath's parser on a frame, to provide the input for the user-space matcher.
    parser: TestRun,
}

impl<'a> Run<'a> {
    pub fn start(rig: &'a Rig, model: &'a Policy) -> Self {
        let compiled = rig.dataplane.compiled_interface(&"eth0".parse().unwrap()).unwrap();
        let parser = TestRun::load(compiled, &rig.dataplane.view(), 0, false).unwrap();
        Self { rig, parser, comparison: Comparison::start(model, rig.program(), counters(rig)) }
    }

    pub fn check(&mut self, frame: &[u8], fields: &Fields) -> Decision<'a> {
        // Parse before the real program runs, since that run changes the flow table.
        let context = self.parser.run(frame, Default::default()).unwrap();
        let decision = self.comparison.check(frame, fields);
        if decision.reason != "block" {
            let is_the_state =
                |state: &State| Some(state.word()) == fields.state.map(|state| state.word());
            let state = State::ALL.into_iter().find(is_the_state).unwrap_or(State::Unknown);
            let packet = ParsedPacket::new(&context.packet, frame, state, 0);
            let interface = &self.parser.compiled.interface;
            let rules = self.rig.policy.matching_rules(&packet, interface, &self.rig.sets);
            let found: Vec<&str> = rules.map(|rule| &*rule.name).collect();
            let expected: Vec<&str> = decision.rules.iter().map(|rule| &*rule.name).collect();
            assert_eq!(found, expected, "the matcher in policy\n{fields:?}\n{frame:02x?}");
        }
        decision
    }

    /// Returns how many rules have matched some frame.
    pub fn finish(self) -> usize {
        self.comparison.finish(&counters(self.rig))
    }
}

fn counters(rig: &Rig) -> Counters {
    let mut counters = Counters::new();
    let mut add = |key: String, count| *counters.entry(key).or_default() += count;
    for (outcome, traffic) in Outcome::ALL.into_iter().zip(rig.outcomes()) {
        add(format!("packets {}", outcome.verdict().word()), traffic.packets);
        add(format!("bytes {}", outcome.verdict().word()), traffic.bytes);
        match (outcome.verdict(), outcome.detail()) {
            (Verdict::Drop, detail) => add(format!("drops {}", detail.word()), traffic.packets),
            (_, Detail::Target(target)) => add(format!("redirects {target}"), traffic.packets),
            _ => {}
        }
    }
    let ledger = rig.dataplane.view().ledger;
    for (name, slot) in rig.rule_slots() {
        let traffic = ledger.rule_traffic.total(slot).unwrap();
        add(format!("rule packets {name}"), traffic.packets);
        add(format!("rule bytes {name}"), traffic.bytes);
    }
    counters
}

fn compare(rig: &Rig, model: &Policy, frames: impl IntoIterator<Item = Vec<u8>>) -> usize {
    let mut run = Run::start(rig, model);
    for frame in frames {
        run.check(&frame, &Fields::of(&frame));
    }
    run.finish()
}

/// Adds or removes entries of one set, in the dataplane and in the model. Returns their prefixes.
fn edit(rig: &mut Rig, model: &mut Policy, random: &mut Random) -> Vec<Block> {
    let (name, set) = random.rng.choice(&mut model.sets).unwrap();
    let entries = rig.sets.get_mut(name.as_str()).unwrap().held_by_mut(Holder::operator());
    let max_count = random.pick(&[1, 1, 4, 60]);
    let blocks;
    if random.rng.bool() && !set.runtime.is_empty() {
        blocks = random.rng.choose_multiple(set.runtime.iter().copied(), max_count);
        set.runtime.retain(|entry| !blocks.contains(entry));
        prefixes(&blocks).into_iter().for_each(|prefix| assert!(entries.remove(prefix)));
    } else {
        blocks = random.several(max_count, Random::prefix);
        set.runtime.extend(&blocks);
        prefixes(&blocks).into_iter().for_each(|prefix| _ = entries.add(prefix, None));
    }
    rig.apply_set_edits();
    blocks
}

/// Truncates the frame to every length that a BPF test run accepts.
fn cuts(frame: Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    (14..=frame.len()).map(move |length| frame[..length].to_vec())
}

/// Like [`cuts`], but corrects the IP length field, so that the IP header stays valid and only the
/// headers after it are truncated.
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

/// Set `XDPD_SEED` to choose the first seed: to try other policies, or to repeat a failure.
#[also_on(arm64)]
#[test]
fn random_policies_edits_and_frames() {
    const RULE_COUNTS: [usize; 10] = [6, 65, 1, 64, 300, 0, 20, 2100, 63, 129];
    let first: u64 = env::var("XDPD_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (mut rig, mut rules, mut matched) = (Rig::new(""), 0, 0);
    for seed in first..first + scaled(20, 2) {
        println!("seed {seed}");
        let (mut random, count) = (Random::new(seed), RULE_COUNTS[seed as usize % 10]);
        let mut policy = random.policy(count);
        rig.install(&policy.toml_with_all_rules());
        rules += count;
        matched += compare(&rig, &policy, (0..scaled(5000, 500)).map(|_| random.frame(&policy)));

        let whole =
            (0..scaled(30, 5)).map(|_| random.frame(&policy)).filter(|frame| frame.len() < 400);
        compare(
            &rig,
            &policy,
            whole.flat_map(|frame| cuts(frame.clone()).chain(consistent_cuts(frame))),
        );

        for _ in 0..scaled(8, 3) {
            let mut frames = Vec::new();
            for prefix in edit(&mut rig, &mut policy, &mut random).repeat(4) {
                let (src, dst) = (random.around(prefix), random.around(prefix));
                frames.push(Packet { src, dst, ..Packet::default() }.bytes());
            }
            frames.extend((0..200).map(|_| random.frame(&policy)));
            compare(&rig, &policy, frames);
        }
    }
    println!("{matched} of {rules} rules were a first match");
    assert!(matched * 20 > rules, "the frames reach too few rules to prove much");
}

/// Builds a rule that matches this frame's MACs, addresses, ports and other header fields exactly.
fn exact_rule(number: usize, fields: &Fields) -> Rule {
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
        conditions.extend(
            address.map(|address| Condition::Address(side, vec![Block(address, address)], vec![])),
        );
    }
    conditions.extend(fields.tcp_flags.map(|flags| Condition::TcpFlags(vec![(flags, !flags)])));
    conditions.extend(
        fields
            .fragment
            .map(|is_fragment| Condition::Fragment(if is_fragment { "true" } else { "false" })),
    );
    Rule { name: format!("r{number}"), conditions, action: ["drop", "tx"][number % 2] }
}

#[also_on(arm64)]
#[test]
fn captures() {
    let (mut rig, mut random) = (Rig::new(""), Random::new(1));
    let frames: Vec<Vec<u8>> = match test_data("pcaps") {
        Some(dir) => {
            let mut paths: Vec<_> =
                fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
            paths.sort();
            paths.iter().flat_map(|path| read_capture(path)).collect()
        }
        None => (0..300).map(|_| random.frame(&Policy::default())).collect(),
    };
    let parsed: Vec<Fields> = frames.iter().map(|frame| Fields::of(frame)).collect();
    let rules = parsed
        .iter()
        .filter(|fields| !fields.malformed)
        .enumerate()
        .map(|(n, fields)| exact_rule(n, fields));
    let exact_rules = Policy { file_rules: rules.collect(), ..Policy::default() };
    random.anchors = parsed.iter().flat_map(|fields| [fields.src, fields.dst]).flatten().collect();

    for policy in [exact_rules, random.policy(15), random.policy(200)] {
        rig.install(&policy.toml_with_all_rules());
        let matched = compare(&rig, &policy, frames.clone());
        println!("{} frames matched {matched} rules", frames.len());
        let sample = frames.iter().step_by(scaled(1, 20)).cloned();
        compare(
            &rig,
            &policy,
            sample.flat_map(|frame| {
                cuts(frame.clone()).take(120).chain(consistent_cuts(frame).take(80))
            }),
        );
    }
}

#[also_on(arm64)]
#[test]
fn classbench_sets() {
    let (mut rig, action) = (Rig::new(""), |position: usize| ["drop", "pass", "tx"][position % 3]);
    let public =
        ["acl1_1k", "fw1_1k", "acl1_10k", "fw1_10k"].map(|name| (name, classbench::load(name)));
    let generated = ("short prefixes", classbench::with_short_prefixes());
    for (name, rules) in public.into_iter().chain([generated]).take(scaled(5, 2)) {
        rig.install(&format!("[interfaces.eth0]\n{}", classbench::toml(&rules, action)));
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
            conditions
                .extend(proto.map(|proto| Condition::Number(Number::Proto, vec![proto..=proto])));
            conditions
                .extend((rule.flags != (0, 0)).then(|| Condition::TcpFlags(vec![rule.flags])));
            Rule { name: format!("r{position}"), conditions, action: action(position) }
        });
        let policy = Policy { file_rules: file_rules.collect(), ..Policy::default() };
        let packets = classbench::packets(&rules, scaled(10_000, 1000), 1);
        let matched = compare(&rig, &policy, packets.iter().map(Packet::bytes));
        println!("{name}: {matched} of {} rules were a first match", rules.len());
        assert!(matched > rules.len() / 10);
    }
}
