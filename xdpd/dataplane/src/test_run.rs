//! Runs single frames through a copy of the program that counts nothing and sends nothing.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_PROG_ARRAY};
use bytemuck::Pod;
use xdpd_abi::context::{Context as PacketContext, ContextRoom};
use xdpd_abi::inspection::State;
use xdpd_abi::settings::{ContextSettings, TestRunSettings, Uses};
use xdpd_abi::tables::Selector;
use xdpd_compile::{CompiledRules, Placement};
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Name, Policy, PoolBalance, Sets};

use super::binding::{SetsHandle, Tables, build_sets};
use super::callees;
use super::flows::Flows;
use super::lease::Lease;
use super::live::Dataplane;
use super::loader::{Program, load_xdp};
use super::pins;
use super::view::View;
use super::wiring::Wiring;
use crate::sys::bpf::{self, Map, MapShape};
use xdpd_host::Host;

/// The program writes to these, so a test run gets stand-ins.
const COUNTERS: [&str; 4] = ["EVENTS", "SHARED_EVENTS", "MARKS", "TURNS"];

/// In a test run's own program array. No action leads there, since it is a link's place in the real one.
const INSPECT_SLOT: u32 = 1;

/// One interface of a policy, whose tables stay as they are while this lives.
pub struct Subject {
    pub interface: DeviceName,
    pub policy: Arc<Policy>,
    pub placement: Arc<Placement>,
    pub sets: Sets,
    tables: Arc<Tables>,
    bank: Lease,
    record: (u32, Uses),
}

impl Dataplane {
    /// `None` if the interface is not in the policy in force.
    pub fn subject(&self, interface: &DeviceName) -> Option<Subject> {
        let live = self.live.as_ref()?;
        Some(Subject {
            record: *live.interfaces.get(interface)?,
            interface: interface.clone(),
            policy: live.policy.clone(),
            placement: live.placement.clone(),
            sets: live.sets.contents().clone(),
            tables: live.binding.tables.clone(),
            bank: live.bank.clone(),
        })
    }
}

impl Subject {
    /// For a policy that is not in force. `None` if the interface is not in it. Blocks.
    pub fn of_trial(
        policy: Policy,
        sets: &Sets,
        interface: &DeviceName,
        host: &Host,
        running: &View,
    ) -> Result<Option<Self>> {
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
        // A test run calls nothing, so any slot will do for a program that is there.
        let is_callable = |name: &&Name| {
            !running.absent_programs.contains_key(*name)
                && callees::is_pinned(&running.kernel, name)
        };
        let programs = policy.programs().into_iter().filter(is_callable);
        let placement = Placement {
            program_slots: programs.map(|name| (name.clone(), 0)).collect(),
            device_slots: policy.devices().into_iter().cloned().zip(1..).collect(),
            steering_slots,
            rule_slots: (0..policy.rules.len() as u32).collect(),
            ..wiring.placement()
        };
        let table = build_sets(sets)?;
        let rules = CompiledRules::of(&policy, &placement, &table.classes)?;
        let interface = host.name_among(interface, policy.interfaces.keys());
        let Some(&record) = rules.interfaces.get(&interface) else { return Ok(None) };
        let (tables, bank) =
            Tables::filled(&running.kernel, &rules, SetsHandle::of(&table), &wiring.broadcasts)?;
        let (policy, placement, tables) = (Arc::new(policy), Arc::new(placement), Arc::new(tables));
        Ok(Some(Self { interface, policy, placement, sets: sets.clone(), tables, bank, record }))
    }
}

pub struct TestRun {
    pub subject: Subject,
    program: Program,
    /// Not one for each CPU, so that it can be read whichever ran the test.
    context: Map<ContextRoom>,
    /// The kernel empties it once it is closed.
    _stages: Map<u32>,
}

impl TestRun {
    /// Blocks. Without `with_limits`, every limit admits the packet, whatever its present state.
    pub fn load(
        subject: Subject,
        running: &View,
        rx_queue: u16,
        with_limits: bool,
    ) -> Result<Self> {
        let (kernel, tables, (offset, uses)) = (&running.kernel, &subject.tables, subject.record);
        let mut settings = tables.settings(kernel, uses);
        let selector = tables.rules.selector(&subject.bank, offset).0 | Selector::BANS;
        settings.test_run = TestRunSettings { on: 1, selector, rx_queue: rx_queue.into() };

        let context = private_map("xdpd_test_run", BPF_MAP_TYPE_ARRAY as u32, 1)?;
        let stages =
            private_map("xdpd_test_stage", BPF_MAP_TYPE_PROG_ARRAY as u32, INSPECT_SLOT + 1)?;
        settings.contexts =
            ContextSettings { map: context.as_fd().as_raw_fd() as u32, cpu_mask: 0 };
        settings.inspect_slot = INSPECT_SLOT;
        let buckets =
            (with_limits && uses.limits != 0).then(|| kernel.ledger.buckets()).transpose()?;
        let sockets = bpf::open_pin(&kernel.sockets.join(pins::pin_name(&subject.interface)));
        let (flows, mut maps) = (Flows::if_present(&kernel.flows), tables.maps());
        maps.push(("PROGRAMS", stages.as_fd()));
        maps.extend(buckets.iter().map(|map| ("BUCKETS", map.as_fd())));
        maps.extend(sockets.iter().map(|map| ("SOCKETS", map.as_fd())));
        maps.extend(flows.iter().map(|map| ("FLOWS", map.as_fd())));
        let mut object = kernel.loader.object(&settings, &maps, &COUNTERS)?;
        if uses.inspection != 0 {
            let inspect = load_xdp(&mut object, "xdpd_inspect")?;
            let linked = stages.set(INSPECT_SLOT, &[inspect.as_fd().as_raw_fd() as u32]);
            linked.context("cannot link the programs")?;
        }
        let program = load_xdp(&mut object, "xdpd_general")?;
        Ok(Self { subject, program, context, _stages: stages })
    }

    /// The frame has at least an Ethernet header. Without a `state`, the host's own is looked up.
    pub fn run(&mut self, frame: &[u8], state: Option<State>) -> Result<PacketContext> {
        let mut room: ContextRoom = [0; _];
        start_of(&mut room).inspection.assumed_state = state.map_or(0, |it| it as u32);
        let ran =
            self.context.set(0, &[room]).and_then(|()| bpf::test_run(&*self.program.fd, frame));
        let room =
            ran.and_then(|()| self.context.get(0)).context("the kernel refused the test run")?;
        Ok(*start_of(&mut room.unwrap_or([0; _])))
    }
}

fn start_of(room: &mut ContextRoom) -> &mut PacketContext {
    bytemuck::from_bytes_mut(&mut bytemuck::bytes_of_mut(room)[..size_of::<PacketContext>()])
}

fn private_map<V: Pod>(name: &str, kind: u32, entries: u32) -> Result<Map<V>> {
    let shape = MapShape { kind, value_size: size_of::<V>() as u32, entries, flags: 0 };
    bpf::create_map(name, shape, None).and_then(Map::new).context("cannot create a BPF map")
}
