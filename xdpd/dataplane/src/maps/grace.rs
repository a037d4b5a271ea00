//! Waits until every packet that is now inside a program has left it.

use std::os::fd::{AsFd, OwnedFd};

use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_ARRAY_OF_MAPS};

use crate::sys::bpf::{self, Map, MapShape, create_map};
use xdpd_policy::error::{Context, Result};

/// Waits for an RCU grace period by updating a map of maps, which makes the kernel wait for one.
pub struct Grace {
    outer: Map<u32>,
    inner: OwnedFd,
}

impl Grace {
    pub fn new() -> Result<Self> {
        let shape = |kind| MapShape { kind, value_size: 4, entries: 1, flags: 0 };
        let create = || {
            let inner = create_map("xdpd_grace", shape(BPF_MAP_TYPE_ARRAY as u32), None)?;
            let outer = shape(BPF_MAP_TYPE_ARRAY_OF_MAPS as u32);
            let outer = Map::new(create_map("xdpd_grace", outer, Some(inner.as_fd()))?)?;
            std::io::Result::Ok(Self { outer, inner })
        };
        create().context("cannot create a BPF map")
    }

    pub fn wait(&self) -> Result<()> {
        self.outer.set(0, &[bpf::raw(&self.inner)]).context("cannot wait for packets in flight")
    }
}
