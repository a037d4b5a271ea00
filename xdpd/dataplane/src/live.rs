//! What the dataplane has in the kernel, and what it has made ready for the next change.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use xdpd_abi::ledger::{Bulks, RETIRED_SLOT};
use xdpd_abi::settings::Uses;
use xdpd_abi::tables::Selector;
use xdpd_compile::{ClassRows, CompiledRules, Placement};
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Name, Policy, Sets};

use super::binding::{Binding, Kernel, SetMap, SetsHandle};
use super::callees::Callees;
use super::dispatch::Dispatch;
use super::hooks::Hooks;
use super::lease::Lease;
use super::ledger::{Ledger, SlotKey};
use super::links::{self, Link, Role};
use super::loader::Loader;
use super::pins::{self, PinDir};
use super::reclaimer::{Reclaimer, Ticket};
use super::route_watch;
use super::sampler::Sampler;
use super::slots::{self, Slots};
use super::taps::Observer;
use super::tracepoints::{self, Tracepoints};
use super::view::{Attached, View};
use super::wiring::Wiring;
use xdpd_host::{Host, LastRuns};

/// What is to be in force.
pub struct Goal<'a> {
    pub policy: &'a Arc<Policy>,
    pub sets: &'a Sets,
    pub host: &'a Host,
    pub last_runs: &'a LastRuns,
    /// Failing to attach one of these is an error. For any other it is a problem to report.
    pub required: &'a BTreeSet<DeviceName>,
    /// Whether someone asked for it, and so would rather have an error than a feature missing.
    pub is_requested: bool,
    /// Whether the sets get a new table, even though the present one has their entries.
    pub renews_sets: bool,
}

/// What is in force.
pub(super) struct Live {
    pub policy: Arc<Policy>,
    pub wiring: Wiring,
    pub placement: Arc<Placement>,
    pub callees: Callees,
    pub sets: SetMap,
    /// Since when the cells that edits have replaced are waiting to be used again.
    pub sets_cooling: Option<Ticket>,
    pub binding: Arc<Binding>,
    pub bank: Lease,
    /// The offset of each interface's record in the bank, and what its programs need.
    pub interfaces: BTreeMap<DeviceName, (u32, Uses)>,
    pub class_rows: ClassRows,
    pub has_bans: bool,
    pub queues_before: Arc<BTreeMap<u32, Bulks>>,
}

/// The slow parts of a change, as far as they have been built.
#[derive(Default)]
pub struct Parts {
    pub(super) sets: Option<SetMap>,
    /// How often the table has been sent off to catch up with edits.
    pub(super) rounds: u32,
    pub(super) rules: Option<Compiled>,
    pub(super) binding: Option<Arc<Binding>>,
    pub(super) callees: Callees,
}

/// Compiled rules, and what from.
pub(super) struct Compiled {
    pub policy: Arc<Policy>,
    pub placement: Arc<Placement>,
    pub sets: SetsHandle,
    pub rules: CompiledRules,
}

/// Builds the next part, on any thread.
pub type Order = Box<dyn FnOnce() -> Result<Parts> + Send>;

/// Why a change cannot be made yet.
pub enum Wait {
    /// The outcome goes to [`Dataplane::accept`].
    Build(Order),
    /// Until [`Dataplane::reap`] returns true.
    Grace,
}

/// What a change took out of use, which packets in flight may still need.
#[derive(Default)]
pub(super) struct Retired {
    pub leases: Vec<Lease>,
    pub binding: Option<Arc<Binding>>,
    pub rule_slots: Vec<u32>,
    pub steering_slots: Vec<u32>,
    pub spill_slots: Vec<u32>,
    /// Whether the shared maps and the pins may have entries that are no longer needed.
    pub is_rewired: bool,
    /// What takes long to free.
    pub bulk: Vec<Box<dyn Send>>,
}

pub struct Dataplane {
    pub(super) pins: PinDir,
    pub(super) kernel: Arc<Kernel>,
    pub(super) observer: Arc<Observer>,
    pub(super) reclaimer: Reclaimer,
    pub(super) device_slots: Slots,
    /// The whole names of the slots' owners, as far as this daemon has met them.
    pub(super) device_names: BTreeMap<SlotKey, DeviceName>,
    pub(super) rule_slots: Slots,
    pub(super) steering_slots: Slots,
    pub(super) spill_slots: Slots,
    pub(super) links: BTreeMap<DeviceName, Link>,
    pub(super) marks: Hooks,
    pub(super) egress: Hooks,
    pub(super) route_watch: Thread,
    /// The program slots of an earlier daemon.
    pub(super) inherited: Vec<Lease>,
    /// Why an interface of the policy has no link.
    pub(super) unattached: BTreeMap<DeviceName, String>,
    /// Features that could not be set up, with the cause.
    pub(super) problems: Vec<String>,
    /// The indexes of the devices whose programs have changed since anyone asked.
    pub(super) touched: BTreeSet<u32>,
    pub(super) live: Option<Live>,
    /// Or why the last one could not be built.
    pub(super) parts: Result<Parts>,
    pub(super) wait: Option<Wait>,
    pub(super) retired: VecDeque<(Ticket, Retired)>,
    pub(super) is_untidy: bool,
    tracepoints: Tracepoints,
    replaced_ledger: bool,
}

impl Dataplane {
    /// Adopts what is pinned. The traffic stays with the programs that are there until a swap.
    pub fn open(pins: PinDir, host: &Host, last_runs: &LastRuns, secret: [u64; 3]) -> Result<Self> {
        links::check_layout(&pins)?;
        let (ledger, loader) = (Arc::new(Ledger::open(&pins.ledger())?), Loader::new(&pins)?);
        let (dispatch, inherited) = Dispatch::open(&pins, ledger.cpus.shape.entries)?;
        pins::make_dir(&pins.links())?;
        let mut links = links::adopt(&pins, host, inherited.entries)?;
        for (name, link) in &mut links {
            let device = host.device(name).filter(|_| link.generic);
            link.fallback = device.and_then(|device| last_runs.inherited(name, device));
            if let Ok(None) = dispatch.program_at(link.entry.lease.number()) {
                link.role = Role::PassThrough;
            }
        }
        let (dispatch, sockets, callees) = (Arc::new(dispatch), pins.sockets(), pins.callees());
        pins::make_dir(&callees)?;
        let (flows, (ipsec, listener, reports)) = (pins.flows(), Default::default());
        let kernel = Arc::new(Kernel {
            sampler: Arc::new(Sampler::new(dispatch.contexts.clone())?),
            loader,
            ledger,
            dispatch,
            sockets,
            callees,
            flows,
            secret,
            ipsec,
            listener,
            reports,
            return_paths: OnceLock::new(),
        });
        let (ledger, reading) = (&kernel.ledger, "cannot read the counters' owners");
        Ok(Self {
            tracepoints: tracepoints::attach(&kernel.loader, ledger, &pins.ledger()),
            device_slots: Slots::read(&ledger.device_slots, RETIRED_SLOT + 1).context(reading)?,
            rule_slots: Slots::read(&ledger.rule_slots, 0).context(reading)?,
            steering_slots: Slots::read(&ledger.steering_slots, 0).context(reading)?,
            spill_slots: Slots::read(&ledger.spill_slots, 0).context(reading)?,
            replaced_ledger: pins.has_other_ledger()?,
            observer: Arc::new(Observer::new(kernel.clone())),
            reclaimer: Reclaimer::spawn()?,
            marks: Hooks::for_marks(&pins),
            egress: Hooks::for_state(&pins),
            route_watch: route_watch::spawn(ledger)?,
            inherited: inherited.slots,
            device_names: BTreeMap::new(),
            unattached: BTreeMap::new(),
            problems: Vec::new(),
            touched: BTreeSet::new(),
            live: None,
            parts: Ok(Parts::default()),
            wait: None,
            retired: VecDeque::new(),
            is_untidy: false,
            links,
            kernel,
            pins,
        })
    }

    /// Whether the host has changed in a way that a swap would follow.
    pub fn is_outdated(&self, host: &Host) -> bool {
        self.live.as_ref().is_none_or(|live| {
            live.wiring != Wiring::of(&live.policy, host)
                || live.wiring.lost_a_device(&self.kernel.ledger, &live.placement.device_slots)
                || self.links.iter().any(|(name, link)| !link.holds(host.device(name)))
                || self.links.iter().any(|(name, link)| {
                    host.device(name).is_some_and(|it| link.may_be_forgotten(host, it))
                })
                || self.have_callees_changed()
        })
    }

    pub fn lacks_a_tc_program(&mut self) -> bool {
        self.live.as_ref().is_some_and(|Live { wiring, .. }| {
            self.marks.is_missing_on_any(&wiring.marking)
                | self.egress.is_missing_on_any(&wiring.watched_egress)
        })
    }

    /// Nothing announces a pin, so this is asked every second.
    pub fn have_callees_changed(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.callees.have_changed(&self.kernel))
    }

    /// Whether an interface is there but would not take the program, so that it is worth retrying.
    pub fn was_refused(&self, host: &Host) -> bool {
        let is_free = |name: &DeviceName| host.ethernet(name).is_ok_and(|it| it.program.is_none());
        let pass_throughs = self.live.iter().flat_map(|live| &live.wiring.pass_throughs);
        self.unattached.keys().chain(pass_throughs).any(is_free)
    }

    /// The kernel announces no attaching or detaching through a link.
    pub fn take_touched_devices(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.touched)
    }

    /// The flags of the selector of the interface with this slot.
    pub(super) fn flags(kernel: &Kernel, observer: &Observer, has_bans: bool, slot: u32) -> u32 {
        (u32::from(has_bans) * Selector::BANS)
            | (u32::from(observer.watches(slot)) * Selector::OBSERVED)
            | (u32::from(kernel.sampler.is_on()) * Selector::SAMPLED)
    }

    /// Points every link at the policy in force, with its flags as they should be now.
    pub fn refresh_selectors(&self) {
        let Some(live) = &self.live else { return };
        for (name, &(offset, _)) in &live.interfaces {
            if let Some(entry) = self.links.get(name).map(|link| &link.entry) {
                let rules = &live.binding.tables.rules;
                let flags = Self::flags(
                    &self.kernel,
                    &self.observer,
                    live.has_bans,
                    live.placement.device_slots[name],
                );
                rules.select(&entry.lease, Selector(rules.selector(&live.bank, offset).0 | flags));
            }
        }
    }

    pub fn view(&self) -> View {
        let attached =
            self.links.iter().filter_map(|(name, it)| Some((name.clone(), Attached::of(it)?)));
        let devices = self.device_slots.taken.iter().map(|(key, &slot)| {
            let name = self.device_names.get(key).map(ToString::to_string);
            (name.unwrap_or_else(|| slots::device_name(key)), slot)
        });
        let live = self.live.as_ref();
        let blind_queues = live.and_then(|live| live.binding.queues.as_ref()?.as_ref().err());
        let blind_queues = blind_queues.map(|cause| {
            format!(
                "reserve and spill are off, since no queue's depth can be seen: {}",
                cause.message
            )
        });
        View {
            ledger: self.kernel.ledger.clone(),
            observer: self.observer.clone(),
            placement: live.map(|live| live.placement.clone()).unwrap_or_default(),
            attached: attached.collect(),
            unattached: self.unattached.clone(),
            devices: devices.collect(),
            tracepoints: self.tracepoints.clone(),
            replaced_ledger: self.replaced_ledger,
            problems: self.problems.iter().cloned().chain(blind_queues).collect(),
            absent_programs: live.iter().flat_map(|live| live.callees.problems()).collect(),
            blind_routes: (self.kernel.ipsec.get().and_then(|it| it.as_ref().err()))
                .filter(|_| live.is_some_and(|live| !live.wiring.routers.is_empty()))
                .map(|cause| cause.message.clone()),
            queues_before: live.map(|live| live.queues_before.clone()).unwrap_or_default(),
            kernel: self.kernel.clone(),
        }
    }
}

pub(super) fn has_bans(sets: &Sets) -> bool {
    sets.get(&Name::block()).is_some_and(|block| !block.is_empty())
}
