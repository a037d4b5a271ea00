//! How things stood after the latest change.

use std::sync::Arc;

use itertools::Itertools;
use xdpd_policy::{DeviceName, Policy};

use super::recent_edits::RecentEdits;
use crate::dataplane::{View, sum};
use crate::host::{Device, Host};
use crate::state::State;

#[derive(Clone)]
pub struct Snapshot {
    pub state: State,
    pub policy: Arc<Policy>,
    pub host: Arc<Host>,
    pub view: Arc<View>,
    /// Why the config file is not what is running.
    pub reload_error: Option<String>,
    /// What else has gone wrong.
    pub problems: Vec<String>,
    pub(super) recent_edits: RecentEdits,
}

impl Snapshot {
    /// What the policy calls the device that has this name or altname.
    pub fn interface_name(&self, name: &DeviceName) -> DeviceName {
        self.host.name_among(name, self.policy.interfaces.keys())
    }

    /// What keeps a redirect or a mark of the policy from working.
    pub fn redirect_problems(&self) -> Vec<String> {
        let Self { policy, view, .. } = self;
        let mut problems = view.problems.clone();
        problems.extend(self.mute_egresses().map(|device| {
            let advice = match &*device.driver {
                "veth" => "turn GRO on at its far end, or attach an XDP program there",
                _ => "attach the interfaces that send to it in generic mode",
            };
            format!("{} cannot take XDP frames; {advice}", device.name)
        }));
        let marking = policy.usage().into_iter().filter(|(_, usage)| usage.marks);
        for (name, link) in marking.filter_map(|(name, _)| view.attached.get_key_value(name)) {
            let slot = view.placement.device_slots.get(name);
            let events = slot.and_then(|&slot| view.ledger.events.get_all(slot).ok());
            if let (true, Err(cause)) = (link.generic, policy.check_marks_in_generic_mode(name)) {
                problems.push(cause.message);
            } else if let failures @ 1.. = sum(events.unwrap_or_default()).mark_failures {
                problems.push(format!(
                    "{failures} packets on {name} lost their mark: its driver has no XDP metadata"
                ));
            }
        }
        problems
    }

    /// The running devices that a native interface sends to, and that the kernel says would refuse.
    pub fn mute_egresses(&self) -> impl Iterator<Item = &Device> {
        let Self { policy, view, host, .. } = self;
        let is_native = |name| view.attached.get(name).is_some_and(|link| !link.generic);
        let native = policy.usage().into_iter().filter(|(name, _)| is_native(*name));
        let targets =
            native.flat_map(|(_, it)| it.actions).unique().flat_map(|it| policy.egresses(it));
        let devices = targets.sorted().dedup().filter_map(|name| host.device(name));
        devices.filter(|device| device.is_running && device.can_transmit == Some(false))
    }
}
