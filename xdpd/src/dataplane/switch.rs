//! Moves every link to its new program, and back again if one cannot follow.

use std::collections::BTreeMap;

use itertools::Itertools;
use xdpd_abi::ledger::ProgramOwner;
use xdpd_abi::settings::Settings;

use super::ledger::Ledger;
use super::links::{self, Link};
use super::loader::{Loader, Program};
use super::wiring::Wiring;
use super::{Goal, marks, pins};
use crate::error::{Context, Result, bail};
use crate::host::Device;
use crate::policy::{DeviceName, Mode, Policy};

pub struct Switch<'a> {
    pub goal: &'a Goal<'a>,
    pub wiring: &'a Wiring,
    pub ledger: &'a Ledger,
    pub pins: &'a pins::PinDir,
    pub links: &'a mut BTreeMap<DeviceName, Link>,
    /// For an interface on its device, in generic mode or not.
    pub settings: &'a dyn Fn(&DeviceName, &Device, bool) -> Settings,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    created: Vec<DeviceName>,
    replaced: Vec<(DeviceName, Option<Program>)>,
    pub unattached: BTreeMap<DeviceName, String>,
    pub problems: Vec<String>,
}

impl Switch<'_> {
    /// `add_targets` runs once every program has loaded, and before any packet sees one.
    pub fn run(
        &mut self,
        loader: &mut Loader,
        add_targets: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Goal { policy, host, .. } = *self.goal;
        links::follow_names(self.links, policy, host)?;
        let mut replacements = Vec::new();
        let mut stale = Vec::new();
        for (name, link) in self.links.iter() {
            let device = host.device(name).filter(|device| link.holds(Some(device)));
            match (device, policy.interfaces.get(name)) {
                (Some(_), Some(it)) if link.is_pass_through() && it.mode() == Mode::Generic => {
                    stale.push(name.clone())
                }
                (Some(device), Some(_)) => {
                    replacements
                        .push((name.clone(), self.load(loader, name, device, link.generic)?));
                }
                (Some(_), None)
                    if !self.wiring.pass_throughs.contains(name) || link.is_pass_through() => {}
                (Some(_), None) if !link.generic => {
                    replacements.push((name.clone(), loader.pass_through()?))
                }
                // A link whose device was renamed protects nothing under its name, and may be in the way.
                _ => stale.push(name.clone()),
            }
        }
        add_targets()?;
        self.add_mark_programs(loader, &stale)?;

        let stale = stale.iter().filter_map(|name| self.links.remove(name)).collect_vec();
        stale.iter().try_for_each(Link::remove)?;
        self.create_links(loader, &stale.iter().map(|link| link.program_id).collect_vec())?;
        for (name, program) in replacements {
            let Some(link) = self.links.get_mut(&name) else { continue };
            match link.replace(program) {
                Ok(old) => self.progress.replaced.push((name, old)),
                // The device has just gone, and the news of that is on its way.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOLINK) => {}
                Err(cause) => bail!(Failed, "cannot replace the program on {name}: {cause}"),
            }
        }
        // Detaching cannot be undone without a gap, so it comes last and fails nothing.
        let is_wanted = |name: &DeviceName| {
            policy.interfaces.contains_key(name) || self.wiring.pass_throughs.contains(name)
        };
        for (name, link) in self.links.extract_if(.., |name, _| !is_wanted(name)) {
            link.remove().unwrap_or_else(|cause| tracing::error!("{name}: {cause}"));
        }
        Ok(())
    }

    fn add_mark_programs(&mut self, loader: &mut Loader, stale: &[DeviceName]) -> Result<()> {
        for device in self.wiring.marking.iter().filter_map(|&index| self.goal.host.by_index(index))
        {
            let mut kept = self.links.iter().filter(|(name, _)| !stale.contains(name));
            let is_new = !kept.any(|(_, link)| link.holds(Some(device)));
            match marks::add(loader, &self.pins.marks(), device, is_new) {
                Err(cause) if !self.goal.is_requested => self.progress.problems.push(cause.message),
                added => added?,
            }
        }
        Ok(())
    }

    /// `freed` are our own programs that were detached after the devices were looked at.
    fn create_links(&mut self, loader: &mut Loader, freed: &[u32]) -> Result<()> {
        let Goal { policy, host, required, .. } = *self.goal;
        for name in self.wiring.pass_throughs.iter().chain(policy.interfaces.keys()) {
            if self.links.contains_key(name) {
                continue;
            }
            let device = host.ethernet(name).and_then(|device| {
                match self.links.keys().find(|other| host.is_same_device(other, name)) {
                    Some(other) => {
                        bail!(Refused, "it is {other} by another name; keep one of them")
                    }
                    None => check_vacant(device, freed).map(|()| device),
                }
            });
            let attached = match (policy.interfaces.get(name), device) {
                (Some(it), device) => {
                    device.and_then(|device| self.attach(loader, name, device, it.mode()))
                }
                (None, Ok(device)) => loader.pass_through().and_then(|program| {
                    let link = Link::create(
                        self.pins.links().join(pins::pin_name(name)),
                        device,
                        false,
                        program,
                    );
                    link.map_err(|cause| links::explain(device, false, &cause))
                }),
                // Someone else's program lets the driver transmit just as well.
                (None, Err(_)) => continue,
            };
            match attached {
                Ok(link) => {
                    let needs_checking = link.generic && required.contains(name);
                    self.links.insert(name.clone(), link);
                    self.progress.created.push(name.clone());
                    if needs_checking {
                        policy.check_marks_in_generic_mode(name)?;
                    }
                }
                Err(cause) if required.contains(name) => return Err(cause),
                Err(cause) if policy.interfaces.contains_key(name) => {
                    self.progress.unattached.insert(name.clone(), cause.message);
                }
                Err(cause) => self
                    .progress
                    .problems
                    .push(format!("{name} cannot transmit without a program: {cause}")),
            }
        }
        Ok(())
    }

    fn load(
        &self,
        loader: &mut Loader,
        name: &DeviceName,
        device: &Device,
        generic: bool,
    ) -> Result<Program> {
        let settings = (self.settings)(name, device, generic);
        pins::make_dir(&self.pins.sockets())?;
        let sockets = self.pins.sockets().join(pins::pin_name(name));
        let program = loader.xdp(&settings, Some(sockets)).map_err(|cause| cause.prefixed(name))?;
        let owner = ProgramOwner { slot: settings.interface.slot, generic: generic.into() };
        self.ledger.owners.set(program.id, &[owner]).context("cannot register the program")?;
        Ok(program)
    }

    fn attach(
        &self,
        loader: &mut Loader,
        name: &DeviceName,
        device: &Device,
        mode: Mode,
    ) -> Result<Link> {
        let pin = self.pins.links().join(pins::pin_name(name));
        let mut fallback = None;
        if mode != Mode::Generic {
            match Link::create(pin.clone(), device, false, self.load(loader, name, device, false)?)
            {
                Ok(link) => return Ok(link),
                Err(cause) if mode == Mode::Auto && links::is_up_to_the_driver(&cause) => {
                    fallback = Some(links::explain(device, false, &cause).message);
                }
                Err(cause) => return Err(links::explain(device, false, &cause)),
            }
        }
        let link = Link::create(pin, device, true, self.load(loader, name, device, true)?);
        let mut link = link.map_err(|cause| links::explain(device, true, &cause))?;
        link.fallback = fallback;
        Ok(link)
    }

    /// `old` is the policy that stays in force.
    pub fn undo(self, old: Option<&Policy>) {
        for (name, old) in self.progress.replaced {
            let restored = self.links.get_mut(&name).zip(old).map(|(link, old)| link.replace(old));
            if let Some(Err(cause)) = restored {
                tracing::error!("cannot put the old program back on {name}: {cause}");
            }
        }
        for link in self.progress.created.iter().filter_map(|name| self.links.remove(name)) {
            link.remove().unwrap_or_else(|cause| tracing::error!("{cause}"));
        }
        if let Some(old) = old {
            let renamed = links::follow_names(self.links, old, self.goal.host);
            renamed.unwrap_or_else(|cause| tracing::error!("{cause}"));
        }
    }
}

fn check_vacant(device: &Device, freed: &[u32]) -> Result<()> {
    let Some(id) = device.program.filter(|id| !freed.contains(id)) else { return Ok(()) };
    let name = &device.name;
    let flavour = if device.program_is_generic { "xdpgeneric" } else { "xdp" };
    bail!(
        Refused,
        "{name} already has someone else's XDP program (id {id}); \
         stop what loaded it, or run `ip link set dev {name} {flavour} off`"
    )
}
