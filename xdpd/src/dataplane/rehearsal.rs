//! Runs single frames through a copy of the program that counts nothing and sends nothing.

use std::os::fd::AsFd;
use std::sync::Arc;

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_ARRAY;
use xdpd_abi::observe::Record;

use super::loader::Program;
use super::tables::{SetMap, Tables, build_sets};
use super::wiring::Wiring;
use super::{Dataplane, View, pins};
use crate::compile::{Inputs, Placement};
use crate::error::{Context, Result, error};
use crate::host::{Device, Host};
use crate::policy::{DeviceName, Policy, PoolBalance, Sets};
use crate::sys::bpf::{self, Map, MapShape};

/// The program writes to these, so a rehearsal gets stand-ins.
const COUNTERS: [&str; 4] = ["OUTCOMES", "RULE_TRAFFIC", "EVENTS", "TURNS"];

/// The tables of a policy that is not in force.
pub struct Trial {
    policy: Arc<Policy>,
    placement: Arc<Placement>,
    sets: SetMap,
    tables: Tables,
}

impl Trial {
    pub fn build(policy: Policy, sets: &Sets, host: &Host, running: &View) -> Result<Self> {
        let mut policy = Arc::unwrap_or_clone(host.with_aliases(Arc::new(policy)));
        // An adaptive pool that does not exist yet starts out as a static one does.
        let mut steering_slots = running.placement.steering_slots.clone();
        let wiring = Wiring::of(&policy, host);
        steering_slots
            .retain(|name, _| running.placement.pools.get(name) == wiring.pools.get(name));
        for (name, pool) in &mut policy.pools {
            pool.balance
                .take_if(|it| *it == PoolBalance::Adaptive && !steering_slots.contains_key(name));
        }
        let placement = Placement {
            pools: wiring.pools.clone(),
            forwards: wiring.forwards.clone(),
            device_slots: policy.devices().into_iter().cloned().zip(1..).collect(),
            steering_slots,
            rule_slots: (0..policy.rules.len() as u32).collect(),
        };
        let sets = build_sets(sets)?;
        let (classes, secret) = (&sets.classes, running.secret);
        let inputs =
            Inputs { policy: &policy, placement: &placement, classes, secret, blocks: true };
        let tables = Tables::build(&inputs, &wiring)?;
        Ok(Self { policy: Arc::new(policy), placement: Arc::new(placement), sets, tables })
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }
}

pub struct Rehearsal {
    program: Program,
    answer: Map<Record>,
    pub policy: Arc<Policy>,
    pub placement: Arc<Placement>,
    pub sets: Sets,
}

/// What is to be rehearsed.
pub struct Scene {
    pub interface: DeviceName,
    pub rx_queue: u16,
    /// Absent for the policy in force.
    pub trial: Option<Trial>,
    /// Whether a limit's present state counts. Otherwise every limit admits the packet.
    pub with_limits: bool,
}

impl Dataplane {
    /// `None` if the interface is not in that policy.
    pub fn rehearse(&mut self, scene: &Scene, host: &Host) -> Result<Option<Rehearsal>> {
        let live = self.live.as_ref().ok_or_else(|| error!(Refused, "no policy is in force"))?;
        let (policy, placement, sets, tables) = match &scene.trial {
            Some(trial) => (&trial.policy, &trial.placement, &trial.sets, &trial.tables),
            None => (&live.policy, &live.placement, &live.sets, &live.tables),
        };
        let name = &scene.interface;
        if !policy.interfaces.contains_key(name) {
            return Ok(None);
        }
        let absent = Device::default();
        let mut settings = tables.settings(sets, name, host.device(name).unwrap_or(&absent), false);
        (settings.interface.observed, settings.interface.counters) = (1, 0);
        settings.interface.explaining = u32::from(scene.rx_queue) + 1;

        let (kind, value_size) = (BPF_MAP_TYPE_ARRAY as u32, size_of::<Record>() as u32);
        let answer = bpf::create_map(
            "xdpd_answer",
            MapShape { kind, value_size, entries: 1, flags: 0 },
            None,
        );
        let answer = answer.and_then(Map::new).context("cannot create a BPF map")?;
        let buckets = (scene.with_limits && settings.uses.limits != 0)
            .then(|| self.ledger.buckets())
            .transpose()?;
        let mut maps = tables.maps(sets);
        maps.push(("ANSWER", answer.as_fd()));
        maps.extend(buckets.iter().map(|map| ("BUCKETS", map.as_fd())));
        let sockets =
            Some(self.pins.sockets().join(pins::pin_name(name))).filter(|pin| pin.exists());
        let program = self.loader.with_maps(&maps, &COUNTERS, |it| it.xdp(&settings, sockets))?;
        let (policy, placement, sets) =
            (policy.clone(), placement.clone(), sets.contents().clone());
        Ok(Some(Rehearsal { program, answer, policy, placement, sets }))
    }
}

impl Rehearsal {
    /// The frame has at least an Ethernet header.
    pub fn run(&mut self, frame: &[u8]) -> Result<Record> {
        let record = bpf::test_run(&*self.program.fd, frame).and_then(|()| self.answer.get(0));
        Ok(record.context("the kernel refused the test run")?.unwrap_or_default())
    }
}
