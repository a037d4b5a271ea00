//! Points every link at its new policy, and back at the old one if that fails for any link.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_abi::ledger::ProgramOwner;
use xdpd_abi::tables::Selector;
use xdpd_policy::error::{Context, Result, error};
use xdpd_policy::{DeviceName, Mode, Policy};

use super::goal::Goal;
use super::hooks::Hooks;
use super::links::{self, Link, Role};
use super::wiring::Wiring;
use crate::load::dispatch::Entry;
use crate::load::kernel::Kernel;
use crate::load::stages::Stages;
use crate::resources::banks::RuleMap;
use crate::resources::lease::Lease;

/// The programs, the bank and the counters that an interface's packets should use.
pub struct Destination {
    pub stages: Arc<Stages>,
    pub selector: Selector,
    pub counter_slot: u32,
}

/// What the links are switched to.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub goal: &'a Goal<'a>,
    pub wiring: &'a Wiring,
    pub kernel: &'a Kernel,
    pub rules: &'a RuleMap,
    /// Returns `None` for a device that is not one of the policy's interfaces.
    pub destination: &'a dyn Fn(&DeviceName) -> Result<Option<Destination>>,
}

pub struct Switch<'a> {
    pub target: Target<'a>,
    pub links: &'a mut BTreeMap<DeviceName, Link>,
    pub marks: &'a mut Hooks,
    pub egress: &'a mut Hooks,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    pub created: Vec<DeviceName>,
    redirected: Vec<(DeviceName, Role)>,
    pub unattached: BTreeMap<DeviceName, String>,
    pub problems: Vec<String>,
    /// The indexes of the devices that have gained or lost a program.
    pub touched: BTreeSet<u32>,
    /// The leases of the links that were removed or may have failed, whose slots need cleaning up.
    pub released: Vec<Lease>,
    /// Whether a TC program was attached to any device.
    pub has_added_tc_program: bool,
}

impl Switch<'_> {
    /// `add_targets` runs before any packet sees the new policy.
    pub fn run(&mut self, add_targets: impl FnOnce() -> Result<()>) -> Result<()> {
        let Goal { policy, host, .. } = *self.target.goal;
        links::follow_names(self.links, policy, host)?;
        let (mut kept, mut stale, mut to_replace) = (Vec::new(), Vec::new(), Vec::new());
        for (name, link) in self.links.iter() {
            let is_there = link.holds(host.device(name));
            match policy.interfaces.get(name) {
                // The device is gone or renamed. Remove its link, which could block a new link.
                _ if !is_there => stale.push(name.clone()),
                Some(interface) if link.is_pass_through() && interface.mode() == Mode::Generic => {
                    stale.push(name.clone())
                }
                None if !self.target.wiring.pass_throughs.contains(name) => {}
                None if link.generic => to_replace.push(name.clone()),
                _ => kept.push((name.clone(), (self.target.destination)(name)?)),
            }
        }
        add_targets()?;
        self.add_tc_programs(&stale)?;

        let freed = self.remove_all(&stale)?;
        let names = self.target.wiring.pass_throughs.iter().chain(policy.interfaces.keys());
        self.create_links(&names.cloned().collect_vec(), &freed)?;
        // Replace generic links with native pass-through links only after every required attach has
        // succeeded, since a failed attach would fail the change.
        let freed = self.remove_all(&to_replace)?;
        self.create_links(&to_replace, &freed)?;
        for (name, destination) in kept {
            self.redirect(&name, destination)?;
            // If the driver has dropped its program and refuses a copy, attach again in any mode.
            if !self.restore_after_reset(&name)? {
                let freed = self.remove_all(std::slice::from_ref(&name))?;
                self.create_links(&[name], &freed)?;
            }
        }
        // Detach last, and only log errors, because undoing a detach leaves packets unfiltered.
        let is_wanted = |name: &DeviceName| {
            policy.interfaces.contains_key(name) || self.target.wiring.pass_throughs.contains(name)
        };
        for (name, link) in self.links.extract_if(.., |name, _| !is_wanted(name)).collect_vec() {
            self.remove(link).unwrap_or_else(|cause| tracing::error!("{name}: {cause}"));
        }
        Ok(())
    }

    fn redirect(&mut self, name: &DeviceName, to: Option<Destination>) -> Result<()> {
        let Some(link) = self.links.get_mut(name) else { return Ok(()) };
        let doing = format!("cannot switch the policy on {name}");
        let slot = to.as_ref().map(|to| to.counter_slot);
        if link.counter_slot != slot {
            self.target.register(&link.entry, link.generic, slot).context(&doing)?;
            link.counter_slot = slot;
        }
        let role = self.target.point(&link.entry.lease, &link.role, to);
        let role = role.map_err(|cause| error!(Failed, "{doing}: {cause}"))?;
        self.progress.redirected.push((name.clone(), std::mem::replace(&mut link.role, role)));
        Ok(())
    }

    fn remove(&mut self, link: Link) -> Result<()> {
        self.progress.touched.extend(link.device_index().ok().filter(|&index| index != 0));
        self.progress.released.push(link.entry.lease.clone());
        link.remove()
    }

    /// Removes these links, and returns the ids of their programs.
    fn remove_all(&mut self, names: &[DeviceName]) -> Result<Vec<u32>> {
        let links = names.iter().filter_map(|name| self.links.remove(name)).collect_vec();
        let ids = links.iter().map(|link| link.entry.id).collect();
        links.into_iter().try_for_each(|link| self.remove(link)).map(|()| ids)
    }

    fn add_tc_programs(&mut self, stale: &[DeviceName]) -> Result<()> {
        let Wiring { marking, watched_egress, stateful, learns_sources, .. } = self.target.wiring;
        self.egress.set_learns_sources(*learns_sources);
        let load_marks: &dyn Fn(&Kernel) -> _ = &Kernel::mark_object;
        let load_egress: &dyn Fn(&Kernel) -> _ = &|kernel| kernel.egress_object(*learns_sources);
        let marks = (&mut *self.marks, marking, marking, load_marks);
        // Only `state` requires the egress program. Without it, SYN cookies just pass the SYNs.
        let egress = (&mut *self.egress, watched_egress, stateful, load_egress);
        for (hooks, wanted, required, load) in [marks, egress] {
            for device in wanted.iter().filter_map(|&index| self.target.goal.host.by_index(index)) {
                let mut kept = self.links.iter().filter(|(name, _)| !stale.contains(name));
                let is_new = !kept.any(|(_, link)| link.holds(Some(device)));
                let is_required = self.target.goal.is_requested && required.contains(&device.index);
                match hooks.add(device, is_new, || load(self.target.kernel)) {
                    Err(cause) if !is_required => self.progress.problems.push(cause.message),
                    added => self.progress.has_added_tc_program |= added?,
                }
            }
        }
        Ok(())
    }

    /// Reverses a failed switch. The policy `old` stays in force. The caller restores selectors.
    pub fn undo(&mut self, old: Option<&Policy>) {
        for (name, role) in std::mem::take(&mut self.progress.redirected) {
            let Some(link) = self.links.get_mut(&name) else { continue };
            let slot = link.entry.lease.number();
            let restored = match &role {
                Role::Inherited => continue,
                Role::PassThrough => self.target.kernel.dispatch.clear(slot),
                Role::Filter(stages) => self.target.kernel.dispatch.point(slot, &stages.plain.fd),
            };
            match restored {
                Ok(()) => link.role = role,
                Err(cause) => tracing::error!("cannot put the old policy back on {name}: {cause}"),
            }
        }
        for name in std::mem::take(&mut self.progress.created) {
            if let Some(Err(cause)) = self.links.remove(&name).map(|link| self.remove(link)) {
                tracing::error!("{cause}");
            }
        }
        if let Some(old) = old {
            // The next check for a missing TC program then puts the old policy's back.
            self.egress.set_learns_sources(old.usage().values().any(|usage| usage.learns_sources));
            let renamed = links::follow_names(self.links, old, self.target.goal.host);
            renamed.unwrap_or_else(|cause| tracing::error!("{cause}"));
        }
    }
}

impl Target<'_> {
    /// Sends a link's packets to a destination, or straight to the kernel if there is none. This
    /// writes the selector and then the program slot, but packets see a single change: if the
    /// programs change, the old programs read their selectors from another map.
    pub fn point(&self, link: &Lease, from: &Role, to: Option<Destination>) -> io::Result<Role> {
        let Some(Destination { stages, selector, .. }) = to else {
            return self.kernel.dispatch.clear(link.number()).map(|()| Role::PassThrough);
        };
        self.rules.select(link, selector);
        if !matches!(from, Role::Filter(own) if Arc::ptr_eq(own, &stages)) {
            self.kernel.dispatch.point(link.number(), &stages.plain.fd)?;
        }
        Ok(Role::Filter(stages))
    }

    /// Tells the tracepoint programs which counter slot an entry program's events belong to.
    pub fn register(&self, entry: &Entry, generic: bool, slot: Option<u32>) -> io::Result<()> {
        let owner = slot.map(|slot| ProgramOwner { slot, generic: generic.into() });
        owner.map_or(Ok(()), |owner| self.kernel.ledger.owners.set(entry.id, &[owner]))
    }
}
