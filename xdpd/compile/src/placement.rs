//! What the names in a policy resolve to on this host: CPUs, devices and map slots.

use std::collections::BTreeMap;

use xdpd_policy::{DeviceName, Mac, Name};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// Each pool's CPUs and each `forward:` target's devices, if they can take packets.
    pub pools: BTreeMap<Name, Vec<u32>>,
    pub forwards: BTreeMap<Name, Vec<DeviceName>>,
    pub routers: BTreeMap<DeviceName, Router>,
    pub device_slots: BTreeMap<DeviceName, u32>,
    pub steering_slots: BTreeMap<Name, u32>,
    /// The counter slot of each pool that spills.
    pub spill_slots: BTreeMap<Name, u32>,
    /// The program array's slot for each third-party program that is present.
    pub program_slots: BTreeMap<Name, u32>,
    /// Each rule's counter and limiter slot, in policy order.
    pub rule_slots: Vec<u32>,
}

/// The device of an interface that uses the `route` action, or carries other hosts' frames.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Router {
    pub index: u32,
    pub mac: Mac,
    /// The routing flags of an [`Interface`](xdpd_abi::tables::Interface).
    pub routing: u16,
}
