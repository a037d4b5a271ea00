//! Owns everything that xdpd attaches to interfaces: the XDP links and the TC programs.

use std::collections::{BTreeMap, BTreeSet};

use xdpd_host::{Host, LastRuns};
use xdpd_policy::error::Result;
use xdpd_policy::{DeviceName, Policy};

use super::hooks::Hooks;
use super::links::{self, Link, Role};
use super::switch::{Progress, Switch, Target};
use super::wiring::Wiring;
use crate::load::dispatch::Inherited;
use crate::load::kernel::Kernel;
use crate::maps::pins;
use crate::resources::lease::Lease;

pub struct Attachments {
    pub links: BTreeMap<DeviceName, Link>,
    marks: Hooks,
    egress: Hooks,
    /// The program slots of an earlier daemon. Packets use them until the first switch.
    inherited: Vec<Lease>,
    /// The policy's interfaces that have no link, each with the cause.
    pub unattached: BTreeMap<DeviceName, String>,
    /// Features that could not be set up, with the cause.
    pub problems: Vec<String>,
    /// The indexes of the devices whose programs have changed since the engine last asked.
    pub touched: BTreeSet<u32>,
}

/// What a switch has done, whether or not it succeeded.
pub struct Switched {
    pub result: Result<()>,
    /// The program slots that the switch has taken out of use.
    pub released: Vec<Lease>,
    pub has_added_tc_program: bool,
    /// Whether any device has gained or lost a program.
    pub has_changed_devices: bool,
}

impl Attachments {
    /// Takes over the pinned links, and leaves their programs running.
    pub fn adopt(
        kernel: &Kernel,
        inherited: Inherited,
        host: &Host,
        last_runs: &LastRuns,
    ) -> Result<Self> {
        pins::make_dir(&kernel.pins.links())?;
        let mut links = links::adopt(&kernel.pins, host, inherited.entries)?;
        for (name, link) in &mut links {
            let device = host.device(name).filter(|_| link.generic);
            link.fallback = device.and_then(|device| last_runs.inherited(name, device));
            if let Ok(None) = kernel.dispatch.program_at(link.entry.lease.number()) {
                link.role = Role::PassThrough;
            }
        }
        Ok(Self {
            links,
            marks: Hooks::for_marks(&kernel.pins),
            egress: Hooks::for_state(&kernel.pins),
            inherited: inherited.slots,
            unattached: BTreeMap::new(),
            problems: Vec::new(),
            touched: BTreeSet::new(),
        })
    }

    /// Whether a link has lost its device, or a driver may have dropped its program in a reset.
    pub fn are_outdated(&self, host: &Host) -> bool {
        self.links.iter().any(|(name, link)| {
            let device = host.device(name);
            !link.holds(device)
                || device.is_some_and(|device| link.may_have_been_reset(host, device))
        })
    }

    pub fn lack_a_tc_program(&mut self, wiring: &Wiring) -> bool {
        self.marks.is_missing_on_any(&wiring.marking)
            | self.egress.is_missing_on_any(&wiring.watched_egress)
    }

    /// Points every link at the new policy. If that fails for one, all go back to `old_policy`.
    /// `add_targets` runs before any packet sees the new policy.
    pub fn switch(
        &mut self,
        target: Target<'_>,
        add_targets: impl FnOnce() -> Result<()>,
        old_policy: Option<&Policy>,
    ) -> Switched {
        let Self { links, marks, egress, .. } = self;
        let mut switch = Switch { target, links, marks, egress, progress: Progress::default() };
        let result = switch.run(add_targets);
        if result.is_err() {
            switch.undo(old_policy);
        }
        let Progress { unattached, problems, touched, mut released, has_added_tc_program, .. } =
            switch.progress;
        let has_changed_devices =
            has_added_tc_program || !touched.is_empty() || !released.is_empty();
        self.touched.extend(touched);
        if result.is_ok() {
            self.unattached = unattached;
            self.problems = problems;
            released.append(&mut self.inherited);
        }
        Switched { result, released, has_added_tc_program, has_changed_devices }
    }

    pub fn remove_unused_tc_programs(&mut self, wiring: &Wiring, host: &Host) -> Result<()> {
        self.marks.remove_others(&wiring.marking, host)?;
        self.egress.remove_others(&wiring.watched_egress, host)
    }
}
