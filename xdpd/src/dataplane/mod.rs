//! Puts a policy into the kernel, with no moment at which none is there. Only this knows Aya.

mod grace;
mod ledger;
mod links;
mod loader;
mod marks;
mod offsets;
mod pins;
mod rehearsal;
mod slots;
mod steering;
mod swap;
mod switch;
mod tables;
mod taps;
mod tracepoints;
mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Weak};

use xdpd_abi::ledger::{Bulks, RETIRED_SLOT};
use xdpd_abi::observe::Tap;

pub use grace::Grace;
pub use ledger::{Ledger, sum};
pub use pins::PinDir;
pub use rehearsal::{Rehearsal, Scene, Trial};
pub use steering::{Reading, SteeredPool};
pub use tables::{SetMap, build_sets};
pub use taps::OpenTap;
pub use tracepoints::Tracepoints;

use crate::compile::Placement;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::policy::{DeviceName, Name, Policy, Sets};
use ledger::SlotKey;
use links::Link;
use loader::{Loader, Program};
use slots::Slots;
use tables::Tables;
use taps::Taps;
use wiring::Wiring;

/// What is to be in force.
pub struct Goal<'a> {
    pub policy: &'a Arc<Policy>,
    pub sets: &'a Sets,
    pub host: &'a Host,
    /// Failing to attach one of these is an error. For any other it is a problem to report.
    pub required: &'a BTreeSet<DeviceName>,
    /// Whether someone asked for it, and so would rather have an error than a feature missing.
    pub is_requested: bool,
}

/// What is in force.
struct Live {
    policy: Arc<Policy>,
    wiring: Wiring,
    placement: Arc<Placement>,
    sets: SetMap,
    tables: Tables,
    blocks: bool,
    /// The slots of the interfaces whose programs copy packets out.
    observed: BTreeSet<u32>,
    queues_before: Arc<BTreeMap<u32, Bulks>>,
}

pub struct Dataplane {
    pins: PinDir,
    ledger: Arc<Ledger>,
    loader: Loader,
    grace: Grace,
    secret: [u64; 3],
    device_slots: Slots,
    /// The whole names of the slots' owners, as far as this daemon has met them.
    device_names: BTreeMap<SlotKey, DeviceName>,
    rule_slots: Slots,
    steering_slots: Slots,
    taps: Weak<Taps>,
    last_tap: u32,
    /// Features that could not be set up, with the cause.
    problems: Vec<String>,
    links: BTreeMap<DeviceName, Link>,
    /// Why an interface of the policy has no link.
    unattached: BTreeMap<DeviceName, String>,
    tracepoints: Tracepoints,
    replaced_ledger: bool,
    live: Option<Live>,
}

/// What readers need to know of the dataplane, which they cannot ask while it is busy.
#[derive(Clone)]
pub struct View {
    pub ledger: Arc<Ledger>,
    pub placement: Arc<Placement>,
    pub attached: BTreeMap<DeviceName, Attached>,
    pub unattached: BTreeMap<DeviceName, String>,
    /// Every device that has counters, with its slot.
    pub devices: BTreeMap<String, u32>,
    pub tracepoints: Tracepoints,
    /// Whether this daemon found counters of another layout, and so started from zero.
    pub replaced_ledger: bool,
    pub problems: Vec<String>,
    /// By CPU, its queue's counts when the programs were last replaced.
    pub queues_before: Arc<BTreeMap<u32, Bulks>>,
    secret: [u64; 3],
}

#[derive(Clone)]
pub struct Attached {
    pub generic: bool,
    pub program_id: u32,
    pub program: Option<Program>,
    pub fallback: Option<String>,
}

impl Dataplane {
    /// Adopts what is pinned. The traffic stays with the programs that are there until a swap.
    pub fn open(pins: PinDir, host: &Host, secret: [u64; 3]) -> Result<Self> {
        let ledger = Ledger::open(&pins.ledger())?;
        let mut loader = Loader::new(pins.ledger(), pins.staging())?;
        pins::make_dir(&pins.links())?;
        let reading = "cannot read the counters' owners";
        Ok(Self {
            tracepoints: tracepoints::attach(&mut loader, &ledger, &pins.ledger()),
            device_slots: Slots::read(&ledger.device_slots, RETIRED_SLOT + 1).context(reading)?,
            rule_slots: Slots::read(&ledger.rule_slots, 0).context(reading)?,
            steering_slots: Slots::read(&ledger.steering_slots, 0).context(reading)?,
            device_names: BTreeMap::new(),
            taps: Weak::new(),
            last_tap: 0,
            problems: Vec::new(),
            links: links::adopt(&pins.links(), host)?,
            replaced_ledger: !pins.other_ledgers()?.is_empty(),
            unattached: BTreeMap::new(),
            grace: Grace::new()?,
            ledger: Arc::new(ledger),
            live: None,
            loader,
            pins,
            secret,
        })
    }

    /// Makes a change of single entries, in place where it can. Packets may see it entry by entry.
    /// `host` is asked for only if programs have to be replaced.
    pub fn edit(
        &mut self,
        policy: &Arc<Policy>,
        sets: &Sets,
        mut host: impl FnMut() -> Result<Arc<Host>>,
    ) -> Result<()> {
        let required = &BTreeSet::new();
        let edits = self.live.as_ref().and_then(|live| live.sets.edits_towards(sets));
        if let (Some(live), Some(edits)) = (&self.live, edits) {
            // New programs over the old entries come first: if the edit fails, those do no harm.
            if !Arc::ptr_eq(&live.policy, policy) || has_blocks(sets) && !live.blocks {
                let before = live.sets.contents().clone();
                let goal =
                    Goal { policy, sets: &before, host: &*host()?, required, is_requested: false };
                self.swap_tables(&goal, None, has_blocks(sets) || has_blocks(&before))?;
            }
            if let Some(Live { sets: table, tables, .. }) = &mut self.live {
                let wait = || self.grace.wait().is_ok();
                if table.edit(sets, &edits, |classes| tables.rules.cover(classes), wait).is_ok() {
                    return Ok(());
                }
            }
        }
        self.swap(&Goal { policy, sets, host: &*host()?, required, is_requested: false }, None)
    }

    /// Replaces every program, so that each packet sees the old policy whole or the new one. After
    /// a failure the old one is in force. `prebuilt` may lack the latest edits.
    pub fn swap(&mut self, goal: &Goal<'_>, prebuilt: Option<SetMap>) -> Result<()> {
        // No packet reads a table that is not swapped in yet, and edits of nothing are harmless.
        let catch_up = |table: &mut SetMap, edits: Option<Vec<_>>| {
            edits.is_some_and(|edits| table.edit(goal.sets, &edits, |_| Ok(()), || true).is_ok())
        };
        let current = self.live.as_mut().is_some_and(|live| {
            let none = live.sets.edits_towards(goal.sets).filter(Vec::is_empty);
            catch_up(&mut live.sets, none)
        });
        let prebuilt = prebuilt.and_then(|mut table| {
            let edits = table.edits_towards(goal.sets);
            catch_up(&mut table, edits).then_some(table)
        });
        let sets = match prebuilt {
            _ if current => None,
            Some(table) => Some(table),
            None => Some(build_sets(goal.sets)?),
        };
        self.swap_tables(goal, sets, has_blocks(goal.sets))
    }

    /// Whether the host has changed in a way that a swap would follow.
    pub fn is_outdated(&self, host: &Host) -> bool {
        self.live.as_ref().is_none_or(|live| {
            live.wiring != Wiring::of(&live.policy, host)
                || live.wiring.lost_a_device(&self.ledger, &live.placement.device_slots)
                || self.links.iter().any(|(name, link)| !link.holds(host.device(name)))
                || live.observed != self.observed(&live.policy, &live.placement)
        })
    }

    fn observed(&self, policy: &Policy, placement: &Placement) -> BTreeSet<u32> {
        let slots = policy.interfaces.keys().map(|name| placement.device_slots[name]);
        self.taps
            .upgrade()
            .map(|taps| slots.filter(|&slot| taps.watch(slot)).collect())
            .unwrap_or_default()
    }

    /// The programs copy nothing until the next swap, for which [`Self::is_outdated`] then asks.
    pub fn open_tap(&mut self, tap: Tap) -> Result<OpenTap> {
        let taps = match self.taps.upgrade() {
            Some(taps) => taps,
            None => {
                // Programs that still copy do so into a ring that nobody reads.
                self.live.iter_mut().for_each(|live| live.observed.clear());
                Taps::new()?
            }
        };
        (self.taps, self.last_tap) = (Arc::downgrade(&taps), self.last_tap.wrapping_add(1));
        taps.open(Tap { serial: self.last_tap, ..tap })
    }

    /// Whether an interface is there but would not take the program, so that it is worth retrying.
    pub fn was_refused(&self, host: &Host) -> bool {
        let is_free = |name: &DeviceName| host.ethernet(name).is_ok_and(|it| it.program.is_none());
        let pass_throughs = self.live.iter().flat_map(|live| &live.wiring.pass_throughs);
        self.unattached.keys().chain(pass_throughs).any(is_free)
    }

    pub fn view(&self) -> View {
        let attached =
            self.links.iter().filter(|(_, link)| !link.is_pass_through()).map(|(name, link)| {
                let (program, fallback) = (link.program.clone(), link.fallback.clone());
                let attached = Attached {
                    generic: link.generic,
                    program_id: link.program_id,
                    program,
                    fallback,
                };
                (name.clone(), attached)
            });
        let devices = self.device_slots.taken.iter().map(|(key, &slot)| {
            let name = self.device_names.get(key).map(ToString::to_string);
            (name.unwrap_or_else(|| slots::device_name(key)), slot)
        });
        View {
            ledger: self.ledger.clone(),
            placement: self.live.as_ref().map(|live| live.placement.clone()).unwrap_or_default(),
            attached: attached.collect(),
            unattached: self.unattached.clone(),
            devices: devices.collect(),
            tracepoints: self.tracepoints.clone(),
            replaced_ledger: self.replaced_ledger,
            problems: self.problems.clone(),
            queues_before: self
                .live
                .as_ref()
                .map(|live| live.queues_before.clone())
                .unwrap_or_default(),
            secret: self.secret,
        }
    }
}

/// The indexes of the devices that an earlier daemon left attached.
pub fn pinned_devices(pins: &PinDir) -> Result<BTreeSet<u32>> {
    links::pinned_devices(&pins.links())
}

fn has_blocks(sets: &Sets) -> bool {
    sets.get(&Name::block()).is_some_and(|block| block.len() > 0)
}

/// Detaches everything and removes the pins. Returns the interfaces that had a link.
pub fn clean_up(dir: &Path, host: &Host) -> Result<Vec<DeviceName>> {
    let pins = PinDir::open(dir)?;
    let links = links::adopt(&pins.links(), host)?;
    marks::remove_others(&pins.marks(), &BTreeSet::new(), host)?;
    links.values().try_for_each(Link::remove)?;
    pins.remove_all()?;
    Ok(links.into_keys().collect())
}
