//! Resolves a policy's devices and CPUs on this host, and fills the redirect maps with them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use itertools::Itertools;
use xdpd_abi::ledger::{DeviceRole, Vlan, device_pair};
use xdpd_abi::tables::Interface;

use super::routing::{self, router};
use crate::resources::ledger::{Ledger, add_device};
use xdpd_compile::{Placement, Router};
use xdpd_host::Host;
use xdpd_host::topology::{Topology, best_cpus};
use xdpd_policy::{Action, DeviceName, ForwardBalance, Name, Policy, PoolCpus};

/// The host facts that the datapath depends on. A host event needs a swap only if they change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    /// The ingress device indexes of each existing interface: its own, then any bond members'.
    pub ingress: BTreeMap<DeviceName, Vec<u32>>,
    /// The index of each existing device that a `forward:` or `route` action may send to.
    pub egress: BTreeMap<DeviceName, u32>,
    pub pools: BTreeMap<Name, Vec<u32>>,
    pub forwards: BTreeMap<Name, Vec<DeviceName>>,
    /// The device indexes of each `forward:` target that broadcasts, in the policy's order.
    pub broadcasts: Vec<Vec<u32>>,
    /// The indexes of the devices that `route` may send to.
    pub routes: BTreeSet<u32>,
    /// The VLAN devices above those.
    pub vlans: Vec<Vlan>,
    pub routers: BTreeMap<DeviceName, Router>,
    /// Egress devices outside the policy's interfaces whose driver needs a program to transmit.
    pub pass_throughs: BTreeSet<DeviceName>,
    /// The indexes of the interfaces that set marks.
    pub marking: BTreeSet<u32>,
    /// The indexes of the interfaces that need the egress program, for `state` or for SYN cookies.
    pub watched_egress: BTreeSet<u32>,
    /// The indexes of the interfaces whose `state` rules drop real traffic without that program.
    pub stateful: BTreeSet<u32>,
    /// Whether the programs, the egress program included, learn which sources are known.
    pub learns_sources: bool,
    /// The size of each CPU's cpumap queue.
    pub queue_sizes: BTreeMap<u32, u32>,
    /// Pairs of an interface and a device that the interface may forward to.
    pub pairs: BTreeSet<(DeviceName, DeviceName)>,
}

impl Wiring {
    pub fn of(policy: &Policy, host: &Host) -> Self {
        let mut wiring = Self::default();
        let mut feeding = BTreeMap::<&Name, Vec<&Topology>>::new();
        for (name, usage) in policy.usage() {
            let device = host.ethernet(name).ok();
            wiring.learns_sources |= usage.learns_sources;
            let ports = || device.into_iter().flat_map(|device| host.with_members(device));
            if let Some(device) = device {
                wiring.ingress.insert(name.clone(), ports().map(|port| port.index).collect());
                wiring.marking.extend(usage.options.mark.then_some(device.index));
                wiring.stateful.extend(usage.matches_state.then_some(device.index));
                let watches_egress = usage.tracks_flows() || usage.options.syncookies;
                wiring.watched_egress.extend(watches_egress.then_some(device.index));
            }
            let has_forward = usage.has_forward();
            for action in usage.actions {
                match action {
                    Action::Route => {
                        let router = device.map(|device| router(host, device));
                        wiring.routers.extend(router.map(|router| (name.clone(), router)));
                    }
                    Action::Cpu(pool) => {
                        feeding.entry(pool).or_default().extend(ports().map(|port| &port.topology))
                    }
                    Action::Pass
                    | Action::Drop
                    | Action::Reject
                    | Action::Continue
                    | Action::Challenge
                    | Action::Tx
                    | Action::Forward(_)
                    | Action::Xsk
                    | Action::Program(_) => {}
                }
                let egresses = policy.egresses(action).into_iter();
                wiring.pairs.extend(egresses.map(|to| (name.clone(), to.clone())));
            }
            if let Some(device) = device.filter(|_| usage.learns_sources) {
                let bridge = host.bridge_of(device);
                if bridge.is_some() || has_forward {
                    let router = wiring.routers.entry(name.clone()).or_default();
                    router.mac = bridge.unwrap_or(device).mac;
                    router.routing |= Interface::CARRIES_OTHERS;
                }
            }
        }
        if wiring.routers.values().any(|router| router.index != 0) {
            let own = wiring.ingress.iter().map(|(name, indexes)| (name.clone(), indexes[0]));
            wiring.egress = own.collect();
            wiring.routes = wiring.egress.values().copied().collect();
            wiring.vlans = routing::vlans(host, &wiring.routes);
            for router in wiring.routers.values_mut().filter(|_| !wiring.vlans.is_empty()) {
                router.routing |= Interface::HAS_VLANS;
            }
        }
        let needs_program = |name: &&DeviceName| {
            !policy.interfaces.keys().any(|interface| host.is_same_device(interface, name))
                && host.ethernet(name).is_ok_and(|device| host.needs_program_to_transmit(device))
        };
        wiring.pass_throughs =
            wiring.pairs.iter().map(|(_, to)| to).unique().filter(needs_program).cloned().collect();
        for (name, pool) in &policy.pools {
            let cpus = match pool.cpus {
                Some(PoolCpus::Auto) => {
                    best_cpus(feeding.remove(name).unwrap_or_default(), &host.online_cpus)
                }
                _ => pool.listed_cpus() & &host.online_cpus,
            };
            wiring.pools.insert(name.clone(), cpus.into_iter().collect());
        }
        let queues = xdpd_compile::queues(policy, &wiring.pools);
        wiring.queue_sizes = queues.into_iter().map(|(cpu, queue)| (cpu, queue.size)).collect();
        for (name, forward) in &policy.forwards {
            let present =
                forward.devices().iter().filter_map(|name| Some((name, host.ethernet(name).ok()?)));
            let present: Vec<_> = present.collect();
            let indexes = present.iter().map(|&(name, device)| (name.clone(), device.index));
            wiring.egress.extend(indexes);
            // Skip devices that are down, unless all are: the kernel's error then names the cause.
            let any_running = present.iter().any(|(_, device)| device.is_running);
            let usable = present.iter().filter(|(_, device)| device.is_running || !any_running);
            if forward.balance() == ForwardBalance::Broadcast {
                wiring.broadcasts.push(usable.clone().map(|(_, device)| device.index).collect());
            }
            wiring.forwards.insert(name.clone(), usable.map(|&(name, _)| name.clone()).collect());
        }
        wiring
    }

    /// The part of a placement that depends on the host. The caller adds the slots.
    pub fn placement(&self) -> Placement {
        let (pools, forwards, routers) =
            (self.pools.clone(), self.forwards.clone(), self.routers.clone());
        Placement { pools, forwards, routers, ..Placement::default() }
    }

    fn roles(&self, slots: &BTreeMap<DeviceName, u32>) -> BTreeMap<u32, DeviceRole> {
        let mut roles = BTreeMap::<u32, DeviceRole>::new();
        for (name, indexes) in &self.ingress {
            indexes.iter().for_each(|&index| roles.entry(index).or_default().ingress = slots[name]);
        }
        for (name, &index) in &self.egress {
            roles.entry(index).or_default().egress = slots[name];
        }
        roles
    }

    /// Adds this wiring's entries to the maps. Removes none that the old policy relies on, since it
    /// may still run.
    pub fn add_to(&self, ledger: &Ledger, slots: &BTreeMap<DeviceName, u32>) -> io::Result<()> {
        for (index, role) in self.roles(slots) {
            let old = ledger.roles.get(index)?.unwrap_or_default();
            let or = |new, old| if new != 0 { new } else { old };
            let (ingress, egress) = (or(role.ingress, old.ingress), or(role.egress, old.egress));
            if old != (DeviceRole { ingress, egress }) {
                ledger.roles.set(index, &[DeviceRole { ingress, egress }])?;
            }
        }
        for (from, to) in &self.pairs {
            let pair = device_pair(slots[from], slots[to]);
            if ledger.transmits.get(pair)?.is_none() {
                ledger.transmits.set(pair, &[])?;
            }
        }
        // Write a cpumap entry only if it differs. Each write starts a new kernel thread, which can
        // reorder packets.
        for (&cpu, &size) in &self.queue_sizes {
            if ledger.cpus.get(cpu)?.is_none_or(|[present, _]| present != size) {
                ledger.cpus.set(cpu, &[[size, 0]])?;
            }
        }
        let slot_of = |index| {
            self.egress.iter().find(|egress| *egress.1 == index).map(|egress| slots[egress.0])
        };
        routing::set_vlans(
            ledger,
            self.vlans.iter().filter_map(|&vlan| Some((vlan, slot_of(vlan.parent)?))),
        )?;
        let mut egress = self.egress.iter();
        egress.try_for_each(|(name, &index)| add_device(&ledger.devices, slots[name], index))
    }

    /// Updates the devices that the `route` action may send out of.
    pub fn set_route_egresses(&self, ledger: &Ledger, host: &Host) -> io::Result<()> {
        routing::set_egresses(ledger, &self.routes, host)
    }

    /// Removes the entries that this wiring does not need. An interface for which `attached` is
    /// false loses its entry too, since someone else's program may be running there.
    pub fn remove_others(
        &self,
        ledger: &Ledger,
        slots: &BTreeMap<DeviceName, u32>,
        attached: impl Fn(&DeviceName) -> bool,
    ) -> io::Result<()> {
        let mut ours = self.clone();
        ours.ingress.retain(|name, _| attached(name));
        let roles = ours.roles(slots);
        for index in ledger.roles.keys()? {
            match roles.get(&index) {
                Some(role) if ledger.roles.get(index)? == Some(*role) => {}
                Some(role) => ledger.roles.set(index, &[*role])?,
                None => ledger.roles.remove(index)?,
            }
        }
        let is_unused = |cpu: &u32| !self.queue_sizes.contains_key(cpu);
        let mut unused = (0..ledger.cpus.shape.entries).filter(is_unused);
        unused.try_for_each(|cpu| ledger.cpus.remove(cpu))?;
        let egress: BTreeSet<u32> = self.egress.keys().map(|name| slots[name]).collect();
        let mut unused = (0..ledger.devices.shape.entries).filter(|slot| !egress.contains(slot));
        unused.try_for_each(|slot| ledger.devices.remove(slot))
    }

    /// Whether a devmap entry is missing. The kernel removes an entry when its device is deleted,
    /// and does not restore it for a new device with the same index.
    pub fn lost_a_device(&self, ledger: &Ledger, slots: &BTreeMap<DeviceName, u32>) -> bool {
        self.egress.keys().any(|name| matches!(ledger.devices.get(slots[name]), Ok(None)))
    }
}
