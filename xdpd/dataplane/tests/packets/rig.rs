//! A dataplane with the interfaces `eth0` and `eth1`, which the test controls directly, without a
//! daemon.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use serde::Deserialize;
use xdpd_abi::ledger::Outcomes;
use xdpd_dataplane::{Dataplane, Goal, PinDir, Wait};
use xdpd_host::{LastRuns, Prober};
use xdpd_lab::{Lab, Peer, Program};
use xdpd_lists::{Block, Prefix};
use xdpd_policy::{Entries, FileLayer, Layers, List, Policy, Set, SetConfig, Sets};

pub const PINS: &str = "/sys/fs/bpf/xdpd";

pub struct Rig {
    pub dataplane: Dataplane,
    pub policy: Arc<Policy>,
    pub sets: Sets,
    _peers: [Peer; 2],
    _lab: Lab,
}

/// The config keys of `[sets.NAME]` that these tests use.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SetKeys {
    entries: Vec<String>,
    exclude: Vec<String>,
}

pub fn prefixes(blocks: impl IntoIterator<Item = impl ToString>) -> Vec<Prefix> {
    let parse = |text: String| text.parse::<Block>().unwrap().prefixes().collect::<Vec<_>>();
    blocks.into_iter().flat_map(|block| parse(block.to_string())).collect()
}

/// Reads a policy that is written as in the config file.
fn read(config: &str) -> Layers {
    let mut keys: toml::Table = config.parse().unwrap();
    let mut layers = Layers::default();
    for (name, set) in keys.remove("sets").iter().flat_map(|sets| sets.as_table().unwrap()) {
        let SetKeys { entries, exclude } = set.clone().try_into().unwrap();
        let exclude = xdpd_policy::criteria::aggregated(prefixes(exclude));
        let set = Set {
            config: Some(Arc::new(SetConfig { exclude, ..SetConfig::default() })),
            file: Entries::from(Arc::new(List::new(prefixes(entries)))),
            ..Set::default()
        };
        layers.sets.insert(name.parse().unwrap(), set);
    }
    layers.file = Arc::new(FileLayer { policy: keys.try_into().unwrap(), ..FileLayer::default() });
    layers
}

impl Rig {
    pub fn new(config: &str) -> Self {
        let lab = Lab::enter();
        let peers = [lab.peer(0), lab.peer(1)];
        let pins = PinDir::open(Path::new(PINS)).unwrap();
        let host = Prober::default().host().unwrap();
        let dataplane =
            Dataplane::open(pins, &host, &LastRuns::default(), [1, 2, 3], Default::default())
                .unwrap();
        let mut rig =
            Self { dataplane, policy: Arc::default(), sets: Sets::new(), _peers: peers, _lab: lab };
        rig.install(config);
        rig
    }

    pub fn install(&mut self, config: &str) {
        let layers = read(config);
        self.policy = Arc::new(layers.resolve().unwrap());
        self.sets = layers.sets;
        self.swap();
    }

    /// Applies changes to `self.sets`: by editing the loaded table if possible, or else by a full
    /// swap.
    pub fn apply_set_edits(&mut self) {
        let edits = self.dataplane.edits_towards(&self.sets);
        if !edits.is_some_and(|edits| self.dataplane.edit(&self.sets, &edits)) {
            self.swap();
        }
    }

    fn swap(&mut self) {
        let host = Prober::default().host().unwrap();
        let required: BTreeSet<_> = self.policy.interfaces.keys().cloned().collect();
        let goal = Goal {
            policy: &self.policy,
            sets: &self.sets,
            host: &host,
            last_runs: &LastRuns::default(),
            required: &required,
            is_requested: true,
            renews_sets: false,
        };
        let plan = loop {
            match self.dataplane.prepare(&goal) {
                Poll::Ready(plan) => break plan.unwrap(),
                Poll::Pending => wait(&mut self.dataplane),
            }
        };
        self.dataplane.swap(&goal, plan).unwrap();
        while !self.dataplane.tidy_up(&host) {
            wait(&mut self.dataplane);
        }
    }

    /// The program on eth0.
    pub fn program(&self) -> Program {
        Program::by_id(self.dataplane.view().attached["eth0"].program_id).unwrap()
    }

    /// The outcome counters of eth0.
    pub fn outcomes(&self) -> Outcomes {
        let view = self.dataplane.view();
        view.ledger.outcomes.total(view.devices["eth0"]).unwrap()
    }

    /// Each rule's name, and its counter's slot.
    pub fn rule_slots(&self) -> Vec<(&str, u32)> {
        let slots = self.dataplane.view().placement.rule_slots.clone();
        self.policy.rules.iter().map(|rule| &*rule.name).zip(slots).collect()
    }
}

fn wait(dataplane: &mut Dataplane) {
    match dataplane.take_wait().unwrap() {
        Wait::Build(build) => dataplane.accept(build()),
        Wait::Grace => {
            std::thread::sleep(Duration::from_millis(2));
            dataplane.reap();
        }
    }
}
