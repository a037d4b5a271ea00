//! What the policy and the host tell the guard about each interface's packets.

use std::collections::{BTreeMap, BTreeSet};

use xdpd_guard::{Sample, Threshold};
use xdpd_lists::{Family, Prefix};
use xdpd_policy::{Action, DeviceName, Guard, Match, Sets};

use crate::engine::Snapshot;

struct Interface {
    slot: u16,
    /// Whether every packet that the interface admits goes to this host's network stack.
    is_for_the_stack: bool,
    tracks_flows: bool,
}

pub struct HostFacts {
    pub settings: Guard,
    interfaces: BTreeMap<DeviceName, Interface>,
    /// The host's own addresses, in the IP families that it does not forward.
    addresses: BTreeSet<Prefix>,
    excluded: Option<Match>,
}

impl HostFacts {
    pub fn of(Snapshot { policy, host, view, .. }: &Snapshot) -> Self {
        let devices = || host.devices.values();
        let forwards_ipv4 = devices().any(|device| !device.is_loopback && device.forwards_ipv4);
        let forwards_ipv6 = devices().any(|device| !device.is_loopback && device.forwards_ipv6);
        let forwards = |family| if family == Family::V4 { forwards_ipv4 } else { forwards_ipv6 };
        let addresses = devices().flat_map(|device| &device.addresses).map(|address| address.0);
        let interfaces = policy.usage().into_iter().filter_map(|(name, usage)| {
            let stays_here = |action: &Action| matches!(action, Action::Pass | Action::Cpu(_));
            let diverts = usage.actions.iter().any(|action| action.admits() && !stays_here(action));
            let above = host.device(name).and_then(|device| host.by_index(device.controller?));
            let slot = *view.placement.device_slots.get(name)? as u16;
            let is_for_the_stack = !diverts && above.is_none_or(|device| device.is_bond);
            let tracks_flows = usage.matches_state;
            Some((name.clone(), Interface { slot, is_for_the_stack, tracks_flows }))
        });
        Self {
            settings: policy.guard.clone(),
            interfaces: interfaces.collect(),
            addresses: addresses.filter(|address| !forwards(address.family())).collect(),
            excluded: policy.guard.sources(""),
        }
    }

    pub fn threshold(&self) -> Threshold {
        Threshold(self.settings.threshold().rates()[0])
    }

    /// Returns each interface with its ledger slot.
    pub fn interfaces(&self) -> impl Iterator<Item = (&DeviceName, u16)> {
        self.interfaces.iter().map(|(name, entry)| (name, entry.slot))
    }

    pub fn tracks_flows(&self, interface: &DeviceName) -> bool {
        self.interfaces.get(interface).is_some_and(|entry| entry.tracks_flows)
    }

    /// Returns a predicate: are packets to this address certain to be delivered locally? On a host
    /// that forwards they never are, because DNAT may send any of them on to a container.
    pub fn ends_here(&self, interface: &DeviceName) -> impl Fn(Prefix) -> bool + use<'_> {
        let is_for_the_stack =
            self.interfaces.get(interface).is_some_and(|entry| entry.is_for_the_stack);
        move |address| is_for_the_stack && self.addresses.contains(&address)
    }

    pub fn excludes(&self, sample: &Sample, sets: &Sets) -> bool {
        let excluded = self.excluded.as_ref().map(Match::criterion);
        excluded.zip(sample.src()).is_some_and(|(excluded, source)| excluded.may_hold(source, sets))
    }
}
