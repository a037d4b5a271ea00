//! Where a policy's names are on this host.

use std::collections::BTreeMap;

use xdpd_policy::{DeviceName, Mac, Name};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The CPUs and devices that can take packets now.
    pub pools: BTreeMap<Name, Vec<u32>>,
    pub forwards: BTreeMap<Name, Vec<DeviceName>>,
    pub routers: BTreeMap<DeviceName, Router>,
    pub device_slots: BTreeMap<DeviceName, u32>,
    pub steering_slots: BTreeMap<Name, u32>,
    /// Where each pool that spills counts that.
    pub spill_slots: BTreeMap<Name, u32>,
    /// Where the other programs that are there lie in the program array.
    pub program_slots: BTreeMap<Name, u32>,
    /// In policy order.
    pub rule_slots: Vec<u32>,
}

/// The device of an interface that routes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Router {
    pub index: u32,
    pub mac: Mac,
    /// The routing flags of an [`Interface`](xdpd_abi::tables::Interface).
    pub routing: u16,
}
