//! The engine's state after its latest change, as other threads read it.

use std::sync::Arc;

use itertools::Itertools;
use xdpd_dataplane::View;
use xdpd_host::obstacles::Obstacle;
use xdpd_host::{Device, Host};
use xdpd_policy::error::shell_word;
use xdpd_policy::{DeviceName, Mode, Policy, Usage};

use super::changes::RecentEdits;
use super::hazards;
use crate::state::State;

#[derive(Clone)]
pub struct Snapshot {
    pub state: State,
    pub policy: Arc<Policy>,
    pub host: Arc<Host>,
    pub view: Arc<View>,
    /// Why the config file is not what is running.
    pub reload_error: Option<String>,
    /// The engine's other problems: with NIC settings, its own chores, and the disk.
    pub problems: Vec<String>,
    pub(super) recent_edits: RecentEdits,
}

impl Snapshot {
    /// Returns whether two snapshots have the same policy, host and view, by comparing pointers.
    pub fn is_set_up_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.policy, &other.policy)
            && Arc::ptr_eq(&self.host, &other.host)
            && Arc::ptr_eq(&self.view, &other.view)
    }

    /// Returns the policy's name for the device that has this name or altname.
    pub fn interface_name(&self, name: &DeviceName) -> DeviceName {
        self.host.name_among(name, self.policy.interfaces.keys())
    }

    /// Returns the commands that detach an interface and attach it in `mode`, with its other
    /// settings kept. `None` if the attach would be refused, leaving the interface unfiltered.
    pub fn reattach(&self, name: &DeviceName, mode: Mode) -> Option<String> {
        if mode == Mode::Generic {
            self.policy.check_marks_in_generic_mode(name).ok()?;
        }
        let (file, runtime) = (&self.state.layers.file.policy, &self.state.layers.runtime.policy);
        let [in_file, mut overrides] =
            [file, runtime].map(|layer| layer.interfaces.get(name).cloned().unwrap_or_default());
        overrides.mode = (in_file.mode() != mode).then_some(mode);
        // Each key is also a flag of `xdpctl attach`, and no value needs quotes.
        let overrides = serde_json::to_value(overrides).ok()?;
        let flags = overrides.as_object()?.iter().map(|(key, value)| match value.as_str() {
            Some(text) => format!(" --{key}={}", text.replace(' ', "")),
            None => format!(" --{key}={value}"),
        });
        let name = shell_word(name);
        Some(format!("xdpctl detach {name} && xdpctl attach {name}{}", flags.format("")))
    }

    /// Returns what prevents native mode on an interface.
    pub fn obstacles(&self, name: &DeviceName) -> Vec<Obstacle> {
        let fallback = self.view.attached.get(name).and_then(|link| link.fallback.as_ref());
        let device = self.host.device(name);
        device.map(|device| self.host.why_not_native(device, fallback)).unwrap_or_default()
    }

    /// Describes an interface that has fallen back to generic mode.
    pub fn fallback(&self, name: &DeviceName) -> Option<String> {
        let is_auto = self.policy.interfaces.get(name)?.mode() == Mode::Auto;
        self.view.attached.get(name).filter(|link| link.generic && is_auto)?;
        let (obstacles, again) = (self.obstacles(name), self.reattach(name, Mode::Auto)?);
        let mut ports = self.host.with_members(self.host.device(name)?);
        Some(match obstacles.is_empty() {
            false => format!("in generic mode, which is slower: {}", Obstacle::list(&obstacles)),
            true if ports.all(|port| port.known_driver().is_some()) => {
                format!("in generic mode, but native mode has become possible; run `{again}`")
            }
            true => format!("in generic mode; to try native mode, run `{again}`"),
        })
    }

    fn native_usage(&self) -> impl Iterator<Item = (&DeviceName, Usage<'_>)> {
        let is_native = |name| self.view.attached.get(name).is_some_and(|link| !link.generic);
        self.policy.usage().into_iter().filter(move |(name, _)| is_native(*name))
    }

    /// Returns the driver limits that break the policy, each with its interface.
    pub fn hazards(&self) -> impl Iterator<Item = (&DeviceName, Obstacle)> {
        self.native_usage().flat_map(|(name, usage)| {
            let to_generic = || self.reattach(name, Mode::Generic);
            let hazards = hazards::of(&self.policy, &self.host, name, &usage, to_generic);
            hazards.into_iter().map(move |hazard| (name, hazard))
        })
    }

    /// Describes what keeps an action or a mark of the policy from working.
    pub fn redirect_problems(&self) -> Vec<String> {
        let Self { policy, view, .. } = self;
        let mut problems = view.problems.clone();
        let absent = view.absent_programs.iter();
        problems
            .extend(absent.map(|(name, why)| format!("program {name}: {why}. Its packets pass")));
        problems.extend(view.route_problem.iter().map(|why| {
            format!(
                "route leaves every packet to the kernel, since it cannot see IPsec policies: {why}"
            )
        }));
        problems.extend(self.hazards().map(|(_, hazard)| hazard.to_string()));
        problems.extend(self.refusing_egresses().map(|device| {
            let advice = match &*device.driver {
                "veth" => "turn GRO on at its far end, or attach an XDP program there",
                _ => "attach the interfaces that send to it in generic mode",
            };
            format!("{} cannot take XDP frames; {advice}", device.name)
        }));
        let marking = policy.usage().into_iter().filter(|(_, usage)| usage.options.mark);
        for (name, link) in marking.filter_map(|(name, _)| view.attached.get_key_value(name)) {
            let slot = view.placement.device_slots.get(name);
            let events = slot.and_then(|&slot| view.ledger.events.total(slot).ok());
            if let (true, Err(cause)) = (link.generic, policy.check_marks_in_generic_mode(name)) {
                problems.push(cause.message);
            } else if let failures @ 1.. = events.unwrap_or_default().mark_failures {
                problems.push(format!(
                    "{failures} packets on {name} lost their mark: its driver has no XDP metadata"
                ));
            }
        }
        problems
    }

    /// Returns the running `forward:` devices of native interfaces that refuse XDP frames.
    pub fn refusing_egresses(&self) -> impl Iterator<Item = &Device> {
        let Self { policy, host, .. } = self;
        let usages = self.native_usage().map(|(_, usage)| usage);
        let devices = usages.flat_map(|usage| hazards::forward_devices(policy, host, &usage));
        let refuses = |device: &&Device| device.is_running && host.transmits(device) == Some(false);
        devices.unique_by(|device| device.index).filter(refuses)
    }
}
