//! Compares the whole daemon with the reference model: the config file, `rule add`, edits of sets and
//! `stats`. The dataplane's own tests compare many more frames.

mod skb;

use xdpd_lab::frame::Packet;
use xdpd_lab::reference::{Block, Comparison, Counters, Fields, Policy, Random};
use xdpd_lab::scaled;

use crate::support::testbed::Testbed;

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
        let eth0 = stats.interfaces.into_iter().find(|interface| interface.name == "eth0").unwrap();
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

    fn compare(&self, policy: &Policy, frames: impl IntoIterator<Item = Vec<u8>>) {
        let mut comparison = Comparison::start(policy, self.bed.program("eth0"), self.counters());
        for frame in frames {
            comparison.check(&frame, &Fields::of(&frame));
        }
        comparison.finish(&self.counters());
    }

    /// Edits one set in both the daemon and the model. Returns the affected prefixes.
    fn edit(&self, policy: &mut Policy, random: &mut Random) -> Vec<Block> {
        let (name, set) = random.rng.choice(&mut policy.sets).unwrap();
        let words =
            |all: &[Block]| all.iter().map(|block| format!("{block}\n")).collect::<String>();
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

#[also_on(arm64)]
#[test]
fn random_policies_and_edits_through_the_daemon() {
    let rig = Rig::new();
    for seed in 0..scaled(20, 2) {
        println!("seed {seed}");
        let mut random = Random::new(seed);
        let mut policy = random.policy([6, 65, 1, 20, 300][seed as usize % 5]);
        rig.install(&policy);
        rig.compare(&policy, (0..scaled(1000, 200)).map(|_| random.frame(&policy)));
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
}
