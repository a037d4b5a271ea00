//! Loads the programs that a packet goes through, for one set of features.

use std::sync::Arc;

use xdpd_abi::fields::Field;
use xdpd_abi::maps::{FLOWS, QUEUES, SEQUENCES};
use xdpd_abi::queues::Queue;
use xdpd_abi::settings::{Settings, Uses};
use xdpd_abi::tables::ActionKind;
use xdpd_policy::DeviceName;
use xdpd_policy::error::{Context, Result};

use super::dispatch::Stage;
use super::feature_maps;
use super::kernel::Kernel;
use super::loader::{Program, load_xdp};
use super::tables::{CounterMaps, Tables};
use crate::maps::bindings::Bindings;
use crate::resources::banks::RuleMap;
use crate::resources::flows::Flows;
use crate::sys::bpf::Map;

/// What a set of programs is specialised for. Interfaces with equal variants share programs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub uses: Uses,
    /// Each interface has its own AF_XDP map, so programs that use one cannot be shared.
    pub sockets: Option<DeviceName>,
}

impl Variant {
    pub fn of(interface: &DeviceName, uses: Uses) -> Self {
        let has_sockets = uses.actions[ActionKind::Xsk as usize] != 0;
        Self { uses, sockets: has_sockets.then(|| interface.clone()) }
    }
}

pub struct Stages {
    pub plain: Program,
    /// The programs that `plain` reaches by tail calls.
    later: Vec<Stage>,
    _sample: Arc<Stage>,
}

impl Stages {
    pub fn load(
        kernel: &Kernel,
        tables: &Tables,
        counters: &CounterMaps,
        queues: Option<&Map<Queue>>,
        variant: &Variant,
        sample: Arc<Stage>,
    ) -> Result<Self> {
        let uses = Uses { queues: queues.map_or(0, |_| variant.uses.queues), ..variant.uses };
        let dispatch = &kernel.dispatch;
        let mut slots = Vec::new();
        let mut slot_for = |name| -> Result<u32> {
            let slot = dispatch.lease_stage()?;
            slots.push((name, slot.clone()));
            Ok(slot.number())
        };
        let settings = Settings {
            reply_slot: if uses.has_replies() { slot_for("xdpd_reply")? } else { 0 },
            inspect_slot: if uses.inspection != 0 { slot_for("xdpd_inspect")? } else { 0 },
            forwarded_slot: if uses.notes_forwards != 0 { slot_for("xdpd_forwarded")? } else { 0 },
            general_slot: slot_for("xdpd_general")?,
            portless_slot: slot_for("xdpd_portless")?,
            sample_slot: sample.slot.number(),
            contexts: dispatch.settings().contexts,
            ..tables.settings(kernel, uses)
        };
        let mut maps = tables.bindings();
        counters.bind(&mut maps);
        dispatch.bind(&mut maps);
        if let Some(queues) = queues {
            maps.bind(QUEUES, queues);
        }
        feature_maps::bind_for_policy(kernel, &uses, variant.sockets.as_ref(), &mut maps)?;
        let mut object = kernel.loader.object(&settings, &maps)?;
        let mut later = Vec::new();
        for (name, slot) in slots {
            let program = load_xdp(&mut object, name)?;
            dispatch.point(slot.number(), &program.fd).context("cannot link the programs")?;
            later.push(Stage { program, slot });
        }
        Ok(Self { plain: load_xdp(&mut object, "xdpd_plain")?, later, _sample: sample })
    }

    /// The largest number of instructions that the verifier processed for any of these programs.
    pub fn verified_instructions(&self) -> u32 {
        let later = self.later.iter().map(|stage| stage.program.verified_instructions);
        later.fold(self.plain.verified_instructions, u32::max)
    }
}

/// Returns the sampler's program. It is loaded with every policy, so that starting to sample only
/// sets a flag. It has two variants, with and without the flow table, and policies share them.
pub fn sample_stage(kernel: &Kernel, has_flows: bool) -> Result<Arc<Stage>> {
    let mut stages = kernel.sample_stages.lock();
    if let Some(stage) = stages[usize::from(has_flows)].upgrade() {
        return Ok(stage);
    }
    let constants = RuleMap::without_rules(kernel.secret)?;
    let mut settings = Settings {
        tables: constants.settings(Default::default()),
        listener: kernel.listener_if(has_flows),
        flows_read_only: 1,
        ..kernel.dispatch.settings()
    };
    settings.uses.fields[Field::State as usize] = 1;
    let mut maps = Bindings::default();
    kernel.dispatch.bind(&mut maps);
    kernel.sampler.bind(&mut maps);
    if has_flows {
        Flows::open(&kernel.pins)?.bind(&mut maps);
    } else {
        maps.use_placeholder(FLOWS);
        maps.use_placeholder(SEQUENCES);
    }
    let program = load_xdp(&mut kernel.loader.object(&settings, &maps)?, "xdpd_sample")?;
    let slot = kernel.dispatch.lease_stage()?;
    kernel.dispatch.point(slot.number(), &program.fd).context("cannot set up the sampler")?;
    let stage = Arc::new(Stage { program, slot });
    stages[usize::from(has_flows)] = Arc::downgrade(&stage);
    Ok(stage)
}
