//! Runs frames for `xdpctl explain` through a copy of the programs that neither counts nor sends.

use std::sync::Arc;

use xdpd_abi::context::{Context as PacketContext, ContextArea};
use xdpd_abi::inspection::State;
use xdpd_abi::maps::{CONTEXTS, PROGRAMS};
use xdpd_abi::settings::{ContextSettings, TestRunSettings};
use xdpd_abi::tables::Selector;
use xdpd_compile::{CompiledRules, Placement};
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Name, Policy, PoolBalance, Sets};

use crate::apply::{CompiledInterface, View};
use crate::attach::Wiring;
use crate::load::callees;
use crate::load::feature_maps;
use crate::load::loader::{Program, load_xdp};
use crate::load::tables::Tables;
use crate::maps::create;
use crate::resources::sets::{SetsHandle, build_sets};
use crate::sys::bpf::{self, Map};
use xdpd_host::Host;

/// The slot of `xdpd_inspect` in a test run's private program array. No `program:NAME` action can
/// collide with it, because the real array reserves this slot for a link.
const INSPECT_SLOT: u32 = 1;

impl CompiledInterface {
    /// Compiles a policy that is not in force. This is slow. `None` if `policy` lacks `interface`.
    pub fn from_policy(
        policy: Policy,
        sets: &Sets,
        interface: &DeviceName,
        host: &Host,
        running: &View,
    ) -> Result<Option<Self>> {
        let mut policy = Arc::unwrap_or_clone(host.complete(Arc::new(policy)));
        // A new adaptive pool has no buckets yet. It would start with a static pool's assignment,
        // so treat it as static.
        let mut steering_slots = running.placement.steering_slots.clone();
        let wiring = Wiring::of(&policy, host);
        steering_slots
            .retain(|name, _| running.placement.pools.get(name) == wiring.pools.get(name));
        for (name, pool) in &mut policy.pools {
            if pool.balance == Some(PoolBalance::Adaptive) && !steering_slots.contains_key(name) {
                pool.balance = None;
            }
        }
        // A test run never calls another program, so all callable ones can share slot 0.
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

/// What a test run takes for granted. For a field that is `None`, it looks up the real value.
#[derive(Clone, Copy, Default)]
pub struct Assumed {
    pub state: Option<State>,
    pub is_known: Option<bool>,
}

pub struct TestRun {
    pub compiled: CompiledInterface,
    program: Program,
    /// One packet context instead of one per CPU, since it is unknown which CPU runs the test.
    context: Map<ContextArea>,
    /// Kept open, because the kernel empties a program array when it is closed.
    _stages: Map<u32>,
}

impl TestRun {
    /// Loads the programs, which is slow. Unless `with_limits`, every rate limit admits the packet.
    pub fn load(
        compiled: CompiledInterface,
        running: &View,
        rx_queue: u16,
        with_limits: bool,
    ) -> Result<Self> {
        let (kernel, tables, (offset, uses)) = (&running.kernel, &compiled.tables, compiled.record);
        let mut settings = tables.settings(kernel, uses);
        let selector = tables.rules.selector(&compiled.bank, offset).0 | Selector::BANS;
        settings.test_run = TestRunSettings { on: 1, selector, rx_queue: rx_queue.into() };

        let doing = "cannot create a BPF map";
        let context = create::unpinned(CONTEXTS).and_then(Map::new).context(doing)?;
        let stages = create::unpinned(PROGRAMS.with_entries(INSPECT_SLOT + 1));
        let stages = stages.and_then(Map::new).context(doing)?;
        settings.contexts = ContextSettings { map: bpf::raw(&context), cpu_mask: 0 };
        settings.inspect_slot = INSPECT_SLOT;
        let mut maps = tables.bindings();
        maps.bind(PROGRAMS, &stages);
        let with_real_buckets = with_limits && uses.limits != 0;
        feature_maps::bind_for_test_run(kernel, &compiled.interface, with_real_buckets, &mut maps)?;
        let mut object = kernel.loader.object(&settings, &maps)?;
        if uses.inspection != 0 {
            let inspect = load_xdp(&mut object, "xdpd_inspect")?;
            let linked = stages.set(INSPECT_SLOT, &[bpf::raw(&inspect.fd)]);
            linked.context("cannot link the programs")?;
        }
        let program = load_xdp(&mut object, "xdpd_general")?;
        Ok(Self { compiled, program, context, _stages: stages })
    }

    /// The frame must have at least an Ethernet header.
    pub fn run(&mut self, frame: &[u8], assumed: Assumed) -> Result<PacketContext> {
        let mut area: ContextArea = [0; _];
        let inspection = &mut start_of(&mut area).inspection;
        inspection.assumed_state = assumed.state.map_or(0, |state| state as u32);
        inspection.assumed_known = assumed.is_known.map_or(0, |is_known| 1 + u32::from(is_known));
        let ran =
            self.context.set(0, &[area]).and_then(|()| bpf::test_run(&*self.program.fd, frame));
        let area =
            ran.and_then(|()| self.context.get(0)).context("the kernel refused the test run")?;
        Ok(*start_of(&mut area.unwrap_or([0; _])))
    }
}

fn start_of(area: &mut ContextArea) -> &mut PacketContext {
    bytemuck::from_bytes_mut(&mut bytemuck::bytes_of_mut(area)[..size_of::<PacketContext>()])
}
