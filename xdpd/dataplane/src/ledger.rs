//! The pinned maps that outlast reloads, restarts and upgrades.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use aya_obj::generated::bpf_map_type::*;
use bytemuck::{Pod, Zeroable};
use xdpd_abi::ledger::{
    self, BucketLine, Bulks, Congestion, DEVICE_SLOTS, DeviceRole, Events, Marks, NextHops, Offers,
    Outcomes, ProgramOwner, RETIRED_SLOT, RULE_SLOTS, RouteSummary, SOURCE_LINES, SPILL_SLOTS,
    STEERING_SLOTS, Thread, Traffic,
};
use xdpd_abi::tables::MAX_POOLS;

use super::counters::{Counters, sum};
use super::pins::{self, pinned};
use super::steering::Steering;
use crate::sys::bpf::{self, Map};
use crate::sys::mapped::{MAPPABLE, MappedArray};
use xdpd_policy::Time;
use xdpd_policy::error::{Context, Result, error};

const RULE_LIMITED: &str = "rule_limited";
const NO_PREALLOCATION: u32 = 1;
/// The counters start with so many slots. Each costs memory on every possible CPU.
const FIRST_DEVICE_SLOTS: u32 = 64;
const FIRST_RULE_SLOTS: u32 = 2048;

/// A cpumap's queue size or a devmap's device index, and then a program, of which xdpd uses none.
pub type RedirectTarget = [u32; 2];
/// A slot's owner: a device's name, or a hash of a rule's. All zeros when it is free.
pub type SlotKey = [u8; 16];

pub struct Ledger {
    dir: PathBuf,
    pub cpus: Map<RedirectTarget>,
    pub devices: Map<RedirectTarget>,
    /// By [`ledger::route_key`].
    pub routes: Map<RedirectTarget>,
    pub next_hops: Map<NextHops>,
    pub route_summary: Map<RouteSummary>,
    pub steering: Steering,
    pub steering_slots: Map<SlotKey>,
    pub outcomes: Counters<Outcomes>,
    pub rule_traffic: Counters<Traffic>,
    /// Packets over a limit, once a policy has had one.
    pub rule_limited: OnceLock<Counters<u64>>,
    pub events: Counters<Events>,
    pub marks: Map<Marks>,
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
    /// In the order of a per-CPU map's values.
    pub possible_cpus: Vec<u32>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Origin {
    started_at: i64,
    namespace: u64,
}

impl Ledger {
    /// Those that every program uses alike. Each is pinned under its name in lower case.
    pub const MAPS: [&str; 17] = [
        "CPUS",
        "DEVICES",
        "TURNS",
        "EVENTS",
        "SHARED_EVENTS",
        "MARKS",
        "NEXT_HOPS",
        "ROUTE_SUMMARY",
        "OFFERS",
        "CONGESTION",
        "SPILLS",
        "ROUTES",
        "STEERING",
        "THREADS",
        "TRANSMITS",
        "OWNERS",
        "ROLES",
    ];

    /// Adopts the maps that are pinned in `dir`, and creates the others.
    pub fn open(dir: &Path) -> Result<Self> {
        pins::make_dir(dir)?;
        let possible_cpus: Vec<u32> = xdpd_host::possible_cpus()?.into_iter().collect();
        let cpus = possible_cpus.last().map_or(1, |last| last + 1);
        let (array, per_cpu, hash) =
            (BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_PERCPU_ARRAY, BPF_MAP_TYPE_HASH);
        pinned::<u64>(dir, "turns", per_cpu, MAX_POOLS as u32, 0)?;
        let pairs = DEVICE_SLOTS * DEVICE_SLOTS;
        let ledger = Self {
            rule_limited: OnceLock::new(),
            cpus: pinned(dir, "cpus", BPF_MAP_TYPE_CPUMAP, cpus, 0)?,
            devices: pinned(dir, "devices", BPF_MAP_TYPE_DEVMAP, DEVICE_SLOTS, 0)?,
            outcomes: Counters::open(dir, "outcomes", FIRST_DEVICE_SLOTS)?,
            rule_traffic: Counters::open(dir, "rule_traffic", FIRST_RULE_SLOTS)?,
            events: Counters::open(dir, "events", FIRST_DEVICE_SLOTS)?
                .with_shared_rest(DEVICE_SLOTS)?,
            marks: pinned(dir, "marks", per_cpu, DEVICE_SLOTS, 0)?,
            next_hops: pinned(dir, "next_hops", array, 1, 0)?,
            route_summary: pinned(dir, "route_summary", array, 1, 0)?,
            routes: pinned(dir, "routes", BPF_MAP_TYPE_DEVMAP_HASH, DEVICE_SLOTS, 0)?,
            steering: steering(dir)?,
            steering_slots: pinned(dir, "steering_slots", array, STEERING_SLOTS, 0)?,
            offers: pinned(dir, "offers", per_cpu, cpus, 0)?,
            congestion: pinned(dir, "congestion", per_cpu, cpus, 0)?,
            spills: pinned(dir, "spills", per_cpu, SPILL_SLOTS, 0)?,
            spill_slots: pinned(dir, "spill_slots", array, SPILL_SLOTS, 0)?,
            threads: pinned(dir, "threads", per_cpu, 1, 0)?,
            transmits: pinned(
                dir,
                "transmits",
                BPF_MAP_TYPE_PERCPU_HASH,
                pairs / 16,
                NO_PREALLOCATION,
            )?,
            owners: pinned(dir, "owners", hash, 2 * DEVICE_SLOTS, 0)?,
            roles: pinned(dir, "roles", hash, 4 * DEVICE_SLOTS, 0)?,
            device_slots: pinned(dir, "device_slots", array, DEVICE_SLOTS, 0)?,
            rule_slots: pinned(dir, "rule_slots", array, RULE_SLOTS, 0)?,
            started_at: origin(dir)?,
            possible_cpus,
            dir: dir.to_owned(),
        };
        if dir.join(RULE_LIMITED).exists() {
            ledger.rule_limited_or_new()?;
        }
        Ok(ledger)
    }

    pub fn rule_limited_or_new(&self) -> Result<&Counters<u64>> {
        let open = || Counters::open(&self.dir, RULE_LIMITED, FIRST_RULE_SLOTS);
        let counters = &self.rule_limited;
        counters.get().map_or_else(|| open().map(|new| counters.get_or_init(|| new)), Ok)
    }

    pub fn clear_rule(&self, slot: u32) -> std::io::Result<()> {
        self.rule_limited.get().map_or(Ok(()), |it| it.clear(slot))?;
        self.rule_traffic.clear(slot)
    }

    /// The rate limiters' state. It is large, so it exists only once a policy has had a limit.
    /// It is mappable only because that makes its lines start on cache lines.
    pub fn buckets(&self) -> Result<Map<BucketLine>> {
        pinned(&self.dir, "buckets", BPF_MAP_TYPE_ARRAY, RULE_SLOTS + SOURCE_LINES, MAPPABLE)
    }

    /// What all CPUs have offered to one's queue. Its drops include those that spared the reserve.
    pub fn offered_to(&self, cpu: u32) -> std::io::Result<Bulks> {
        let offered = sum(self.offers.get_all(cpu)?).counts;
        Ok(Bulks {
            dropped: offered.dropped + sum(self.congestion.get_all(cpu)?).dropped,
            ..offered
        })
    }

    /// The pins of [`super::queues`], whose programs are bound to this ledger's cpumap.
    pub fn queues_dir(&self) -> PathBuf {
        self.dir.join(format!("queues-{}", xdpd_abi::queues::LAYOUT))
    }

    pub fn is_pinned(&self) -> bool {
        self.dir.join("cpus").exists()
    }

    pub fn tracepoint_program(&self, name: &str) -> std::io::Result<OwnedFd> {
        bpf::open_pin(&pins::of_tracepoint_program(&self.dir.join(name)))
    }

    /// Moves a device slot's counts to the retired slot, so that it can be used again.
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
        self.marks.set(slot, &[])
    }
}

fn steering(dir: &Path) -> Result<Steering> {
    let map =
        pinned::<ledger::Steering>(dir, "steering", BPF_MAP_TYPE_ARRAY, STEERING_SLOTS, MAPPABLE)?;
    let bytes = size_of::<ledger::Steering>() * STEERING_SLOTS as usize;
    let mapped = map.as_fd().try_clone_to_owned().and_then(|fd| MappedArray::of(fd, bytes));
    mapped.map(Steering::new).context("cannot map the steering buckets")
}

/// When the ledger started. Refuses one whose tracepoints watch another network namespace.
fn origin(dir: &Path) -> Result<Time> {
    let map = pinned::<Origin>(dir, "origin", BPF_MAP_TYPE_ARRAY, 1, 0)?;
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
            dir.display()
        ));
    }
    Ok(Time::from_millis(origin.started_at))
}
