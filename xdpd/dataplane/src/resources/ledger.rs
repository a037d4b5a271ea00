//! The ledger: the pinned counters and redirect maps, which outlast reloads, restarts and upgrades.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use bytemuck::Zeroable;
use xdpd_abi::ledger::{
    Bulks, Congestion, DEVICE_SLOTS, DeviceRole, Events, Marks, NextHops, Offers, Origin, Outcomes,
    ProgramOwner, RETIRED_SLOT, RedirectTarget, RouteSummary, SlotKey, Thread, Traffic, Vlan,
};
use xdpd_abi::maps::{self, Home};
use xdpd_abi::sources::challenge;
use xdpd_policy::Time;
use xdpd_policy::error::{Context, Result, error};

use super::counters::{Counters, sum};
use super::steering::Steering;
use crate::maps::pins::{self, PinDir};
use crate::sys::bpf::{self, Map};

/// [`xdpd_abi::maps`] says what each map holds.
pub struct Ledger {
    pins: PinDir,
    pub cpus: Map<RedirectTarget>,
    pub devices: Map<RedirectTarget>,
    pub routes: Map<RedirectTarget>,
    pub vlans: Map<Vlan>,
    pub next_hops: Map<NextHops>,
    pub route_summary: Map<RouteSummary>,
    pub steering: Steering,
    pub steering_slots: Map<SlotKey>,
    pub outcomes: Counters<Outcomes>,
    pub rule_traffic: Counters<Traffic>,
    /// Counts the packets over a rule's limit. It is created when a policy first has a limit.
    pub rule_limited: OnceLock<Counters<u64>>,
    pub events: Counters<Events>,
    pub marks: Map<Marks>,
    pub challenges: Map<challenge::Counts>,
    pub offers: Map<Offers>,
    pub congestion: Map<Congestion>,
    pub spills: Map<u64>,
    pub spill_slots: Map<SlotKey>,
    pub threads: Map<Thread>,
    pub transmits: Map<Bulks>,
    pub owners: Map<ProgramOwner>,
    pub roles: Map<DeviceRole>,
    pub device_slots: Map<SlotKey>,
    pub rule_slots: Map<SlotKey>,
    pub started_at: Time,
    /// The CPU numbers, in the order in which a per-CPU map returns its values.
    pub possible_cpus: Vec<u32>,
}

impl Ledger {
    /// Adopts the maps that are pinned, and creates the others.
    pub fn open(pins: &PinDir) -> Result<Self> {
        for &spec in maps::ALL.iter().filter(|spec| matches!(spec.home, Home::Ledger(_))) {
            pins.open_at(&pins.path_of(&spec), spec)?;
        }
        let ledger = Self {
            cpus: pins.open_map(maps::CPUS)?,
            devices: pins.open_map(maps::DEVICES)?,
            routes: pins.open_map(maps::ROUTES)?,
            vlans: pins.open_map(maps::VLANS)?,
            next_hops: pins.open_map(maps::NEXT_HOPS)?,
            route_summary: pins.open_map(maps::ROUTE_SUMMARY)?,
            steering: Steering::new(pins.open_mapped(maps::STEERING)?),
            steering_slots: pins.open_map(maps::STEERING_SLOT_KEYS)?,
            outcomes: Counters::open(pins, maps::OUTCOMES)?,
            rule_traffic: Counters::open(pins, maps::RULE_TRAFFIC)?,
            rule_limited: OnceLock::new(),
            events: Counters::open(pins, maps::EVENTS)?.with_shared_rest(maps::SHARED_EVENTS)?,
            marks: pins.open_map(maps::MARKS)?,
            challenges: pins.open_map(maps::CHALLENGES)?,
            offers: pins.open_map(maps::OFFERS)?,
            congestion: pins.open_map(maps::CONGESTION)?,
            spills: pins.open_map(maps::SPILLS)?,
            spill_slots: pins.open_map(maps::SPILL_SLOT_KEYS)?,
            threads: pins.open_map(maps::THREADS)?,
            transmits: pins.open_map(maps::TRANSMITS)?,
            owners: pins.open_map(maps::OWNERS)?,
            roles: pins.open_map(maps::ROLES)?,
            device_slots: pins.open_map(maps::DEVICE_SLOT_KEYS)?,
            rule_slots: pins.open_map(maps::RULE_SLOT_KEYS)?,
            started_at: origin(pins)?,
            possible_cpus: xdpd_host::possible_cpus()?.into_iter().collect(),
            pins: pins.clone(),
        };
        let limited = maps::RULE_LIMITED;
        if pins.path_of(&limited).exists() || !pins.earlier_versions(&limited)?.is_empty() {
            ledger.rule_limited_or_new()?;
        }
        Ok(ledger)
    }

    pub fn rule_limited_or_new(&self) -> Result<&Counters<u64>> {
        super::get_or_create(&self.rule_limited, || Counters::open(&self.pins, maps::RULE_LIMITED))
    }

    pub fn clear_rule(&self, slot: u32) -> std::io::Result<()> {
        self.rule_limited.get().map_or(Ok(()), |limited| limited.clear(slot))?;
        self.rule_traffic.clear(slot)
    }

    /// The packets that all CPUs have sent to this CPU's queue. Drops for `reserve` are included.
    pub fn offered_to(&self, cpu: u32) -> std::io::Result<Bulks> {
        let mut offered = sum(self.offers.get_all(cpu)?).counts;
        offered.dropped += sum(self.congestion.get_all(cpu)?).dropped;
        Ok(offered)
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.path_of(&maps::CPUS).exists()
    }

    pub fn tracepoint_program(&self, name: &str) -> std::io::Result<OwnedFd> {
        bpf::open_pin(&pins::with_suffix(&self.pins.ledger().join(name), "program"))
    }

    /// Adds a device's counts to the slot for removed devices, and zeroes its own slot for reuse.
    pub fn retire_device(&self, slot: u32) -> std::io::Result<()> {
        let mut events = self.events.total(slot)?;
        for pair in self.transmits.keys()? {
            if pair / DEVICE_SLOTS == slot || pair % DEVICE_SLOTS == slot {
                events.other_egress =
                    sum([events.other_egress, sum(self.transmits.get_all(pair)?)]);
                self.transmits.remove(pair)?;
            }
        }
        self.events.add(RETIRED_SLOT, vec![events])?;
        self.events.clear(slot)?;
        self.outcomes.add(RETIRED_SLOT, self.outcomes.get_all(slot)?)?;
        self.outcomes.clear(slot)?;
        self.challenges.set(slot, &[])?;
        self.marks.set(slot, &[])
    }
}

/// Returns when the ledger was created. Refuses a ledger that belongs to another network namespace.
fn origin(pins: &PinDir) -> Result<Time> {
    let map = pins.open_map(maps::ORIGIN)?;
    let namespace = xdpd_host::namespace_inode()?.into();
    let mut origin = map.get(0).context("cannot read the ledger")?.unwrap_or(Origin::zeroed());
    if origin.started_at == 0 {
        origin = Origin { started_at: Time::now().millis(), namespace };
        map.set(0, &[origin]).context("cannot start the ledger")?;
    }
    if origin.namespace != namespace {
        return Err(error!(
            Refused,
            "the pins in {} belong to an xdpd in another network namespace; \
             give this one its own --pin-dir, or run `xdpd --cleanup`",
            pins.ledger().display()
        ));
    }
    Ok(Time::from_millis(origin.started_at))
}

pub fn add_device(map: &Map<RedirectTarget>, key: u32, index: u32) -> std::io::Result<()> {
    if map.get(key)?.is_some_and(|[present, _]| present == index) {
        return Ok(());
    }
    match map.set(key, &[[index, 0]]) {
        // The device was just deleted. Its netlink event will cause another update.
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidInput => Ok(()),
        added => added,
    }
}
