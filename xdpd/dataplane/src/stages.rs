//! Loads the programs that a packet goes through, for one set of features.

use std::os::fd::AsFd;
use std::sync::Arc;

use aya::Ebpf;
use xdpd_abi::queues::Queue;
use xdpd_abi::settings::{Settings, Uses};
use xdpd_abi::tables::ActionKind;
use xdpd_policy::DeviceName;
use xdpd_policy::error::{Context, Result};

use super::binding::{CounterMaps, Kernel, Tables};
use super::flows::Flows;
use super::lease::Lease;
use super::loader::{Program, load_xdp};
use super::pins;
use super::return_paths::RouteFollower;
use super::sampler::SampleStage;
use crate::sys::bpf::Map;

/// Interfaces of one variant share their programs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub uses: Uses,
    /// AF_XDP sockets are in a map for each interface.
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
    /// Those that it calls, and their places in the program array.
    later: Vec<(Program, Lease)>,
    _sample: Arc<SampleStage>,
    /// While they send cookies.
    _route_follower: Option<Arc<RouteFollower>>,
}

impl Stages {
    pub fn load(
        kernel: &Kernel,
        tables: &Tables,
        counters: &CounterMaps,
        queues: Option<&Map<Queue>>,
        variant: &Variant,
        sample: Arc<SampleStage>,
    ) -> Result<Self> {
        let uses = Uses { queues: queues.map_or(0, |_| variant.uses.queues), ..variant.uses };
        let dispatch = &kernel.dispatch;
        let lease = |is_needed: bool| is_needed.then(|| dispatch.lease_stage()).transpose();
        let slots =
            [lease(uses.has_replies())?, lease(uses.inspection != 0)?, lease(true)?, lease(true)?];
        let [reply_slot, inspect_slot, general_slot, portless_slot] =
            slots.each_ref().map(|slot| slot.as_ref().map_or(0, Lease::number));
        let (contexts, of_tables) = (dispatch.settings().contexts, tables.settings(kernel, uses));
        let sample_slot = sample.slot.number();
        let settings = Settings {
            portless_slot,
            general_slot,
            inspect_slot,
            reply_slot,
            sample_slot,
            contexts,
            ..of_tables
        };
        let mut object = bind(kernel, tables, counters, queues, variant, &settings)?;
        let mut later = Vec::new();
        let names = ["xdpd_reply", "xdpd_inspect", "xdpd_general", "xdpd_portless"];
        for (name, slot) in names.into_iter().zip(slots) {
            let Some(slot) = slot else { continue };
            let program = load_xdp(&mut object, name)?;
            dispatch.point(slot.number(), &program).context("cannot link the programs")?;
            later.push((program, slot));
        }
        let route_follower = (uses.syncookies != 0).then(|| kernel.return_paths()?.follow_routes());
        Ok(Self {
            plain: load_xdp(&mut object, "xdpd_plain")?,
            later,
            _sample: sample,
            _route_follower: route_follower.transpose()?,
        })
    }

    /// The most that any of them took.
    pub fn verified_instructions(&self) -> u32 {
        let later = self.later.iter().map(|(program, _)| program.verified_instructions);
        later.fold(self.plain.verified_instructions, u32::max)
    }
}

/// The large maps exist only once a feature needs them.
fn bind(
    kernel: &Kernel,
    tables: &Tables,
    counters: &CounterMaps,
    queues: Option<&Map<Queue>>,
    Variant { uses, sockets }: &Variant,
    settings: &Settings,
) -> Result<Ebpf> {
    let buckets = (uses.limits != 0).then(|| kernel.ledger.buckets()).transpose()?;
    let sockets =
        sockets.as_ref().map(|name| pins::socket_map(&kernel.sockets, name)).transpose()?;
    let flows = uses.has_state().then(|| Flows::open(&kernel.flows)).transpose()?;
    let return_paths = (uses.syncookies != 0).then(|| kernel.return_paths()).transpose()?;
    let reports = uses.has_replies() || uses.logs | uses.bans != 0;
    let reports = reports.then(|| kernel.reports()).transpose()?;
    let mut maps = tables.maps();
    maps.extend(counters.maps().chain([kernel.dispatch.programs()]));
    maps.extend(buckets.iter().map(|map| ("BUCKETS", map.as_fd())));
    maps.extend(sockets.iter().map(|map| ("SOCKETS", map.as_fd())));
    maps.extend(flows.iter().flat_map(Flows::maps));
    maps.extend(return_paths.into_iter().flat_map(|paths| paths.maps()));
    maps.extend(queues.map(|map| ("QUEUES", map.as_fd())));
    maps.extend(reports.into_iter().flat_map(|it| it.maps()));
    kernel.loader.object(settings, &maps, &[])
}
