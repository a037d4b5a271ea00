//! The targets of the actions `cpu:` and `forward:`: groups of CPUs, and groups of devices.

use std::collections::BTreeSet;

use itertools::Itertools;
use xdpd_abi::queues::QueueLimit;
use xdpd_abi::tables::{GENEVE_PORT, GTP_U_PORT};

use super::table::define_settings;
use crate::error::{Result, error};
use crate::text::{AnyOf, keywords};
use crate::values::fields::UpTo;
use crate::{Cpus, DeviceName, Mac, PoolCpus};

/// Calls a macro with every row. `table.rs` explains the rows.
#[macro_export]
macro_rules! pool_settings {
    ($apply:ident) => {
        $apply! {
            Pool, PoolSettings;
            /// A list like 2-5,8, or auto for the CPUs near the NIC that do not serve its
            /// interrupts
            cpus (PoolCpus, "LIST")
            /// Frames that may wait for each CPU
            queue_size (u32, "N", queue_size() = 2048)
            /// flow, src, round-robin or adaptive
            balance (PoolBalance, "BALANCE", balance() = PoolBalance::Flow)
            /// Whether the innermost flow of a tunnel is hashed
            tunnels (bool, "BOOL", hashes_inner_flow() = true)
            /// The UDP ports that carry VXLAN
            vxlan_ports (Ports, "PORTS", vxlan_ports())
            /// With adaptive, add a CPU when those in use each get more packets per second than
            /// this
            wake_rate (u32, "N", wake_rate() = 1000)
            /// For a packet whose queue is full: drop, or spill to the pool's emptiest queue.
            /// Spilling may reorder a flow
            overflow (Overflow, "WAY", overflow() = Overflow::Drop)
            /// Places in each queue that only rules with --priority may take
            reserve (u32, "N", reserve() = 0)
        }
    };
}

pool_settings!(define_settings);

keywords! {
    PoolBalance, "a way to balance a pool":
    Flow = "flow", Source = "src", RoundRobin = "round-robin", Adaptive = "adaptive",
}

keywords!(Overflow, "a way to deal with a full queue": Drop = "drop", Spill = "spill");

impl Pool {
    const MAX_QUEUE_SIZE: u32 = 16_384;

    /// Empty for `auto`.
    pub fn listed_cpus(&self) -> &BTreeSet<u32> {
        static NONE: BTreeSet<u32> = BTreeSet::new();
        match &self.cpus {
            Some(PoolCpus::Listed(Cpus(cpus))) => cpus,
            _ => &NONE,
        }
    }

    pub fn spills(&self) -> bool {
        self.overflow() == Overflow::Spill
    }

    fn vxlan_ports(&self) -> Ports {
        each_vxlan_port(&self.vxlan_ports)
    }

    pub fn tunnels(&self) -> Tunnels {
        Tunnels::new(self.hashes_inner_flow(), &self.vxlan_ports())
    }

    pub fn validate(&self) -> Result<()> {
        if self.cpus.is_none() {
            return Err(error!(Invalid, "it has no cpus; give a list like 2-5, or auto"));
        }
        self.tunnels().validate()?;
        if !(1..=Self::MAX_QUEUE_SIZE).contains(&self.queue_size()) {
            let cause = error!(Invalid, "queue_size goes from 1 to {}", Self::MAX_QUEUE_SIZE);
            return Err(cause.at(&["queue_size"]));
        }
        let (reserve, size) = (self.reserve(), self.queue_size());
        let most = QueueLimit::capacity(size) - 1;
        if reserve > most {
            let cause = error!(
                Invalid,
                "a reserve of {reserve} leaves no place in a queue of {size}; \
                 lower it to {most} or less, or raise queue_size"
            );
            return Err(cause.at(&["reserve"]));
        }
        Ok(())
    }
}

/// Calls a macro with every row. `table.rs` explains the rows.
#[macro_export]
macro_rules! forward_settings {
    ($apply:ident) => {
        $apply! {
            Forward, ForwardSettings;
            /// The egress devices
            devices (AnyOf<DeviceName>, "A,B")
            /// flow, or broadcast (copy a frame to every device but the one it came in on)
            balance (ForwardBalance, "BALANCE", balance() = ForwardBalance::Flow)
            /// Whether the innermost flow of a tunnel is hashed
            tunnels (bool, "BOOL", hashes_inner_flow() = true)
            /// The UDP ports that carry VXLAN
            vxlan_ports (Ports, "PORTS", vxlan_ports())
            /// The source MAC address to write
            src_mac (Mac, "MAC")
            /// The destination MAC address to write
            dst_mac (Mac, "MAC")
            /// Add a VLAN tag with this id, after any pop
            push_vlan (u32, "ID")
            /// Whether the outermost VLAN tag is removed
            pop_vlan (bool, "BOOL", pops_vlan() = false)
        }
    };
}

forward_settings!(define_settings);

keywords!(ForwardBalance, "a way to balance a forward": Flow = "flow", Broadcast = "broadcast");

impl Forward {
    pub fn devices(&self) -> &[DeviceName] {
        self.devices.as_deref().unwrap_or_default()
    }

    fn vxlan_ports(&self) -> Ports {
        each_vxlan_port(&self.vxlan_ports)
    }

    pub fn tunnels(&self) -> Tunnels {
        Tunnels::new(self.hashes_inner_flow(), &self.vxlan_ports())
    }

    pub fn rewrites(&self) -> bool {
        self.src_mac.or(self.dst_mac).is_some() || self.push_vlan.is_some() || self.pops_vlan()
    }

    pub fn validate(&self) -> Result<()> {
        self.tunnels().validate()?;
        if self.push_vlan.is_some_and(|id| id > 4094) {
            return Err(error!(Invalid, "push_vlan goes from 0 to 4094").at(&["push_vlan"]));
        }
        if self.devices().is_empty() {
            return Err(error!(Invalid, "it has no devices; name at least one"));
        }
        match self.devices().iter().duplicates().next() {
            Some(twice) => Err(error!(Invalid, "it names {twice} twice").at(&["devices"])),
            None => Ok(()),
        }
    }
}

type Ports = AnyOf<UpTo<65535>>;

/// Expands the ranges into single ports. Stops at 1,000, well past the 64 that `validate` allows.
fn each_vxlan_port(given: &Option<Ports>) -> Ports {
    let Some(ports) = given else { return [4789, 8472].into_iter().map(UpTo::single).collect() };
    ports.iter().flat_map(|span| span.range()).take(1000).map(UpTo::single).collect()
}

/// Whether flow hashing looks inside tunnels, and at which UDP ports it expects VXLAN.
pub struct Tunnels {
    pub on: bool,
    pub vxlan_ports: Vec<u32>,
}

impl Tunnels {
    fn new(on: bool, ports: &Ports) -> Self {
        Self { on, vxlan_ports: ports.iter().flat_map(|span| span.range()).collect() }
    }

    fn validate(&self) -> Result<()> {
        let is_taken = |port: &&u32| [GENEVE_PORT, GTP_U_PORT].contains(&(**port as u16));
        let cause = match self.vxlan_ports.iter().find(is_taken) {
            Some(port) => error!(Invalid, "port {port} is taken to be Geneve or GTP-U; remove it"),
            None if self.vxlan_ports.len() > 64 => {
                error!(Invalid, "vxlan_ports takes at most 64 ports")
            }
            None => return Ok(()),
        };
        Err(cause.at(&["vxlan_ports"]))
    }
}
