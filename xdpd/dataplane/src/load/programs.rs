//! A policy's loaded programs and their maps. Loading is slow, so it runs off the engine's thread.

use std::collections::HashMap;
use std::sync::Arc;

use xdpd_abi::queues::Queue;
use xdpd_abi::settings::Uses;
use xdpd_compile::{Interfaces, Placement};
use xdpd_policy::DeviceName;
use xdpd_policy::error::Result;

use super::kernel::Kernel;
use super::queues;
use super::stages::{Stages, Variant, sample_stage};
use super::tables::{CounterMaps, Tables};
use crate::sys::bpf::Map;

/// Later policies reuse these programs if they need the same features and fit into the same maps.
pub struct Programs {
    pub tables: Arc<Tables>,
    pub counters: CounterMaps,
    /// The map of queue depths, if a pool has `reserve` or `spill`. An error disables those two.
    pub queues: Option<Result<Map<Queue>>>,
    /// A load error is stored here, and is reported only when an interface needs that variant.
    pub variants: HashMap<Variant, Result<Arc<Stages>>>,
}

impl Programs {
    pub fn load(
        kernel: &Kernel,
        tables: Tables,
        interfaces: &Interfaces,
        placement: &Placement,
    ) -> Result<Self> {
        let has_limits = interfaces.values().any(|(_, uses)| uses.limits != 0);
        let counters = CounterMaps::with_room_for(placement, has_limits, &kernel.ledger)?;
        let has_flows = interfaces.values().any(|(_, uses)| uses.has_state());
        // Before the flow table is made, so that a new memory can tell whether flows are older.
        if interfaces.values().any(|(_, uses)| uses.sources != 0) {
            kernel.open_sources()?;
        }
        let has_queues = interfaces.values().any(|(_, uses)| uses.queues != 0);
        let queues = has_queues.then(|| queues::watch(kernel));
        let mut variants = HashMap::new();
        for (name, &(_, uses)) in interfaces {
            variants.entry(Variant::of(name, uses)).or_insert_with_key(|variant| {
                let sample = sample_stage(kernel, has_flows)?;
                let queues = queues.as_ref().and_then(|map| map.as_ref().ok());
                Stages::load(kernel, &tables, &counters, queues, variant, sample).map(Arc::new)
            });
        }
        Ok(Self { tables: Arc::new(tables), counters, queues, variants })
    }

    /// A removed interface loses its pinned AF_XDP map. If the interface came back, programs from
    /// before would still use the old map.
    pub fn has_sockets_only_of(&self, interfaces: &Interfaces) -> bool {
        let mut owners = self.variants.keys().filter_map(|variant| variant.sockets.as_ref());
        owners.all(|name| interfaces.contains_key(name))
    }

    pub fn watches_egress(&self) -> bool {
        self.variants.keys().any(|variant| variant.uses.watches_egress())
    }

    pub fn stages(&self, interface: &DeviceName, uses: Uses) -> Option<&Result<Arc<Stages>>> {
        self.variants.get(&Variant::of(interface, uses))
    }
}
