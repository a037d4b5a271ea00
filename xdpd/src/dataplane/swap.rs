//! Replaces the programs: build, load, add targets, switch each link, then retire what is unused.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;

use itertools::Itertools;
use tracing::warn;
use xdpd_abi::ledger::ProgramOwner;
use xdpd_abi::settings::Settings;

use super::ledger::Ledger;
use super::links::{self, Link};
use super::loader::{Loader, Program};
use super::wiring::Wiring;
use super::{Dataplane, Goal, Live, SetMap, pins, slots};
use crate::compile::{Inputs, Placement, RuleTables};
use crate::error::{Context, Result, bail, error};
use crate::host::Device;
use crate::policy::{DeviceName, Mode, Policy};
use crate::sys::mapped::MappedArray;

/// The links of one swap, with what it takes to put them back.
struct Switch<'a> {
    goal: &'a Goal<'a>,
    ledger: &'a Ledger,
    pins: &'a pins::PinDir,
    links: &'a mut BTreeMap<DeviceName, Link>,
    settings: BTreeMap<DeviceName, Settings>,
    created: Vec<DeviceName>,
    replaced: Vec<(DeviceName, Option<Program>)>,
    unattached: BTreeMap<DeviceName, String>,
}

impl Dataplane {
    /// `new_sets` is `None` to keep the table that is live.
    pub(super) fn swap_tables(
        &mut self,
        goal: &Goal<'_>,
        new_sets: Option<SetMap>,
        blocks: bool,
    ) -> Result<()> {
        let wiring = Wiring::of(goal.policy, goal.host);
        let placement = self.place(goal.policy, &wiring)?;
        let sets = new_sets.as_ref().or(self.live.as_ref().map(|live| &live.sets));
        let sets = sets.ok_or_else(|| error!(Failed, "there is no table of sets"))?;
        let (policy, classes, secret) = (goal.policy, &sets.classes, self.secret);
        let inputs = Inputs { policy, placement: &placement, classes, secret, blocks };
        let rules = RuleTables::compile(&inputs, |bytes| {
            let map = MappedArray::create("xdpd_rules", bytes as u32, 1);
            map.context(format_args!("cannot get {} MiB for the rules", (bytes >> 20) + 1))
        })?;
        let has_limits = policy.rules.iter().any(|rule| !rule.limits.is_empty());
        let buckets = has_limits.then(|| self.ledger.buckets()).transpose()?;

        let mut settings = rules.settings.clone();
        settings.values_mut().for_each(|settings| settings.set_roots = sets.roots);
        let mut switch = Switch {
            goal,
            ledger: &self.ledger,
            pins: &self.pins,
            links: &mut self.links,
            settings,
            created: Vec::new(),
            replaced: Vec::new(),
            unattached: BTreeMap::new(),
        };
        let maps = [
            Some(rules.words.as_fd()),
            Some(sets.arena.words.as_fd()),
            buckets.as_ref().map(AsFd::as_fd),
        ];
        let switched =
            self.loader.with_maps(maps, |loader| switch.run(loader, &wiring, &placement));
        if switched.is_err() {
            switch.undo();
        } else {
            self.unattached = switch.unattached;
            if let Some(sets) = new_sets.or(self.live.take().map(|live| live.sets)) {
                let (policy, placement) = (policy.clone(), Arc::new(placement));
                self.live = Some(Live { policy, wiring, placement, sets, rules, blocks });
            }
        }
        if let Err(cause) = self.retire() {
            warn!("cannot remove what the datapath no longer uses: {cause}");
        }
        switched
    }

    fn place(&mut self, policy: &Policy, wiring: &Wiring) -> Result<Placement> {
        let ledger = &self.ledger;
        let (devices, device_keys, rule_keys) = slot_keys(policy);
        let device_slots = (self.device_slots)
            .claim(&ledger.device_slots, &device_keys, |slot| ledger.retire_device(slot))
            .context("cannot set up the interfaces' counters")?;
        let rule_slots = (self.rule_slots)
            .claim(&ledger.rule_slots, &rule_keys, |slot| ledger.rule_traffic.set(slot, &[]))
            .context("cannot set up the rules' counters")?;
        Ok(Placement {
            pools: wiring.pools.clone(),
            forwards: wiring.forwards.clone(),
            device_slots: devices.into_iter().cloned().zip(device_slots).collect(),
            rule_slots,
        })
    }

    /// Leaves in the kernel only what the live policy needs.
    fn retire(&mut self) -> Result<()> {
        let Some(live) = &self.live else { return Ok(()) };
        let (ledger, slots) = (&self.ledger, &live.placement.device_slots);
        self.grace.wait()?;
        let programs: BTreeSet<u32> = self.links.values().map(|link| link.program_id).collect();
        let (_, device_keys, rule_keys) = slot_keys(&live.policy);
        self.device_slots.mark_in_use(&device_keys);
        self.rule_slots.mark_in_use(&rule_keys);
        let mut tidy = || {
            // After a failed swap, this puts back a queue size that the swap had changed.
            live.wiring.add_to(ledger, slots)?;
            live.wiring.remove_others(ledger, slots, |name| self.links.contains_key(name))?;
            let mut gone = ledger.owners.keys()?.into_iter().filter(|id| !programs.contains(id));
            gone.try_for_each(|id| ledger.owners.remove(id))?;
            self.rule_slots.release_idle(&ledger.rule_slots)
        };
        tidy().context("a map update failed")?;
        self.pins.other_ledgers()?.iter().try_for_each(|dir| pins::remove(dir))
    }
}

/// The policy's devices, their keys, and the keys of its rules.
fn slot_keys(policy: &Policy) -> (Vec<&DeviceName>, Vec<[u8; 16]>, Vec<[u8; 16]>) {
    let devices = policy.interfaces.keys().merge(policy.forward_devices()).dedup().collect_vec();
    let device_keys = devices.iter().map(|name| slots::device_key(name)).collect();
    (devices, device_keys, policy.rules.iter().map(|rule| slots::rule_key(&rule.name)).collect())
}

impl Switch<'_> {
    fn run(&mut self, loader: &mut Loader, wiring: &Wiring, placement: &Placement) -> Result<()> {
        let Goal { policy, host, required, .. } = *self.goal;
        let is_held = |name: &DeviceName, link: &Link| link.holds(host.devices.get(&**name));

        // All that can fail without touching traffic comes first.
        let mut replacements = Vec::new();
        for (name, link) in self.links.iter() {
            if policy.interfaces.contains_key(name) && is_held(name, link) {
                replacements.push((name.clone(), self.load(loader, name, link.generic)?));
            }
        }
        wiring
            .add_to(self.ledger, &placement.device_slots)
            .context("cannot add a redirect target")?;

        // A link whose device was renamed protects nothing under its name, and may be in the way.
        let stale = self.links.extract_if(.., |name, link| !is_held(name, link)).collect_vec();
        let freed: Vec<u32> = stale.iter().map(|(_, link)| link.program_id).collect();
        stale.iter().try_for_each(|(_, link)| link.remove())?;

        for (name, interface) in &policy.interfaces {
            if self.links.contains_key(name) {
                continue;
            }
            let attached = host.ethernet(name).and_then(|device| {
                check_vacant(device, &freed)?;
                self.attach(loader, name, device, interface.mode())
            });
            match attached {
                Ok(link) => {
                    self.links.insert(name.clone(), link);
                    self.created.push(name.clone());
                }
                Err(cause) if required.contains(name) => return Err(cause),
                Err(cause) => drop(self.unattached.insert(name.clone(), cause.message)),
            }
        }
        for (name, program) in replacements {
            let Some(link) = self.links.get_mut(&name) else { continue };
            match link.replace(program) {
                Ok(old) => self.replaced.push((name, old)),
                // The device has just gone, and the news of that is on its way.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOLINK) => {}
                Err(cause) => bail!(Failed, "cannot replace the program on {name}: {cause}"),
            }
        }
        // Detaching cannot be undone without a gap, so it comes last and fails nothing.
        for (name, link) in
            self.links.extract_if(.., |name, _| !policy.interfaces.contains_key(name))
        {
            link.remove().unwrap_or_else(|cause| tracing::error!("{name}: {cause}"));
        }
        Ok(())
    }

    fn load(&self, loader: &mut Loader, name: &DeviceName, generic: bool) -> Result<Program> {
        let mut settings = self.settings[name];
        settings.interface.generic = generic.into();
        let program = loader.xdp(&settings).map_err(|cause| cause.prefixed(name))?;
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
            match Link::create(pin.clone(), device, false, self.load(loader, name, false)?) {
                Ok(link) => return Ok(link),
                Err(cause) if mode == Mode::Auto && links::is_up_to_the_driver(&cause) => {
                    fallback = Some(links::explain(device, false, &cause).message);
                }
                Err(cause) => return Err(links::explain(device, false, &cause)),
            }
        }
        let link = Link::create(pin, device, true, self.load(loader, name, true)?);
        let mut link = link.map_err(|cause| links::explain(device, true, &cause))?;
        link.fallback = fallback;
        Ok(link)
    }

    fn undo(self) {
        for (name, old) in self.replaced {
            let restored = self.links.get_mut(&name).zip(old).map(|(link, old)| link.replace(old));
            if let Some(Err(cause)) = restored {
                tracing::error!("cannot put the old program back on {name}: {cause}");
            }
        }
        for link in self.created.iter().filter_map(|name| self.links.remove(name)) {
            link.remove().unwrap_or_else(|cause| tracing::error!("{cause}"));
        }
    }
}

/// `freed` are our own programs that were detached after the device was looked at.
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
