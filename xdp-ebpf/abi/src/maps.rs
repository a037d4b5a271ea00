//! The one table of BPF maps: each map's name, types, size, pin and version.
//!
//! The eBPF programs declare their maps from this table, and the daemon creates them from it.

use core::marker::PhantomData;

use crate::context::{ContextArea, PROGRAM_SLOTS};
use crate::ledger::{DEVICE_SLOTS, RULE_SLOTS, RedirectTarget, SlotKey};
use crate::{
    flows, inspection, ledger, observe, packet, queues, return_paths, sampling, sources, tables,
    trie,
};

/// The kernel's map types, with its numbers. Keys are `u32`, except in a trie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    HashMap = 1,
    Array = 2,
    ProgramArray = 3,
    PerCpuHashMap = 5,
    PerCpuArray = 6,
    LpmTrie = 11,
    ArrayOfMaps = 12,
    DevMap = 14,
    CpuMap = 16,
    XskMap = 17,
    DevMapHash = 25,
    RingBuf = 27,
}

/// The folders on bpffs in which maps are pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folder {
    Entry,
    Ledger,
    Queues,
    Flows,
    Sources,
    Sockets,
}

/// Where a map is pinned, so that it outlasts the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin {
    pub folder: Folder,
    pub file: &'static str,
    /// Raise this when the map's layout or size changes. The daemon then pins a new map as
    /// `FILE-vN`, and removes the old one after the swap. Pinned tracepoint programs keep their
    /// maps, so to change a map that they use, raise [`ledger::LAYOUT`] instead.
    pub version: u32,
    /// A counter's earlier versions stay pinned and are added to every reading, so that an upgrade
    /// loses no count. A new version of a counter may therefore only append fields.
    pub is_counter: bool,
}

/// Who creates a map and *binds* it, which means writing its file descriptor into a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// Always pinned in the ledger's folder. The loader binds it to every program.
    Ledger(Pin),
    /// Created and pinned when a policy first needs it. Its owner in `dataplane` binds it.
    Pinned(Pin),
    /// Freed with the programs that use it. Its owner in `dataplane` binds it.
    Unpinned,
    /// Scratch space. The loader makes a new one for each load.
    Scratch,
}

const fn in_ledger(file: &'static str, version: u32) -> Home {
    Home::Ledger(Pin { folder: Folder::Ledger, file, version, is_counter: false })
}

const fn pinned(folder: Folder, file: &'static str, version: u32) -> Home {
    Home::Pinned(Pin { folder, file, version, is_counter: false })
}

const fn counter(file: &'static str, version: u32) -> Home {
    Home::Pinned(Pin { folder: Folder::Ledger, file, version, is_counter: true })
}

/// As a number of entries: one for each possible CPU.
pub const ONE_PER_CPU: u32 = u32::MAX;
/// As a number of entries: the map's owner chooses.
const VARIES: u32 = 0;

/// `BPF_F_MMAPABLE`: the daemon can mmap the map. Its values then also start on cache lines.
pub const MAPPABLE: u32 = 1 << 10;
const NO_PREALLOC: u32 = 1;

/// One row of the table. `V` is the type of the map's values.
#[derive(Clone, Copy, Debug)]
pub struct Spec<V> {
    pub name: &'static str,
    pub kind: Kind,
    pub value_size: u32,
    /// For a ring buffer, its size in bytes.
    pub entries: u32,
    pub flags: u32,
    pub home: Home,
    value: PhantomData<V>,
}

impl<V> Spec<V> {
    pub const fn with_entries(self, entries: u32) -> Self {
        Self { entries, ..self }
    }

    pub const fn with_value_size(self, value_size: u32) -> Self {
        Self { value_size, ..self }
    }

    /// The same row without its value type, for code that handles all maps alike.
    pub const fn untyped(self) -> Spec<()> {
        let Self { name, kind, value_size, entries, flags, home, .. } = self;
        Spec { name, kind, value_size, entries, flags, home, value: PhantomData }
    }

    pub const fn pin(&self) -> Option<Pin> {
        match self.home {
            Home::Ledger(pin) | Home::Pinned(pin) => Some(pin),
            Home::Unpinned | Home::Scratch => None,
        }
    }
}

macro_rules! maps {
    ($($group:ident {$(
        $(#[$doc:meta])*
        $name:ident: $kind:ident<$value:ty>, $entries:expr, $home:expr $(, $flags:expr)?;
    )+})+) => {
        $($(
            $(#[$doc])*
            pub const $name: Spec<$value> = Spec {
                name: stringify!($name),
                kind: Kind::$kind,
                value_size: size_of::<$value>() as u32,
                entries: $entries,
                flags: 0 $(| $flags)?,
                home: $home,
                value: PhantomData,
            };
        )+)+

        pub const ALL: &[Spec<()>] = &[$($($name.untyped()),+),+];

        /// The type of each map's values, under the map's name.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub mod value {
            use super::*;
            $($(pub type $name = $value;)+)+
        }

        /// Calls `$callback!(group NAME Kind)` for each row.
        #[macro_export]
        macro_rules! for_each_map {
            ($callback:ident) => { $($($callback!($group $name $kind);)+)+ };
        }
    };
}

use Folder::{Entry, Flows, Ledger, Queues, Sockets, Sources};
use Home::{Scratch, Unpinned};

// NAME: kind<value>, entries, home, flags;
maps! {
    // Any eBPF code may use these.
    public {
        /// The cpumap. A value is a queue's size.
        CPUS: CpuMap<RedirectTarget>, ONE_PER_CPU, in_ledger("cpus", 1);
        /// The devices of the `forward:` targets, by device slot.
        DEVICES: DevMap<RedirectTarget>, DEVICE_SLOTS, in_ledger("devices", 1);
        /// The devices that the `route` action may send to, by [`ledger::route_key`].
        ROUTES: DevMapHash<RedirectTarget>, DEVICE_SLOTS, in_ledger("routes", 1);
        /// The VLAN devices that it may receive from and send to.
        VLANS: HashMap<ledger::Vlan>, 2 * ledger::MAX_VLANS, in_ledger("vlans", 1), NO_PREALLOC;
        NEXT_HOPS: Array<ledger::NextHops>, 1, in_ledger("next_hops", 1);
        ROUTE_SUMMARY: Array<ledger::RouteSummary>, 1, in_ledger("route_summary", 1);
        /// One interface's AF_XDP sockets, by queue. It is pinned under the interface's name.
        SOCKETS: XskMap<u32>, 1024, pinned(Sockets, "", 1);
        STEERING: Array<ledger::Steering>, ledger::STEERING_SLOTS, in_ledger("steering", 1), MAPPABLE;
        /// The next bucket of each round-robin pool.
        TURNS: PerCpuArray<u64>, tables::MAX_POOLS as u32, in_ledger("turns", 1);
        /// The rate limiters' token buckets.
        BUCKETS: Array<ledger::BucketLine>, RULE_SLOTS + ledger::SOURCE_LINES, pinned(Ledger, "buckets", 1), MAPPABLE;
        /// The depth of each CPU's cpumap queue.
        QUEUES: Array<queues::Queue>, ONE_PER_CPU, pinned(Queues, "depths", 1), MAPPABLE;

        /// By device slot. This counter and the next two start at this size and grow with the policy.
        OUTCOMES: PerCpuArray<ledger::Outcomes>, 16, counter("outcomes", 2);
        /// What each rule has matched, by rule slot.
        RULE_TRAFFIC: PerCpuArray<ledger::Traffic>, 2048, counter("rule_traffic", 1);
        /// The packets over each rule's limits, by rule slot.
        RULE_LIMITED: PerCpuArray<u64>, 2048, counter("rule_limited", 1);
        /// By device slot.
        MARKS: PerCpuArray<ledger::Marks>, DEVICE_SLOTS, in_ledger("marks", 1);
        /// By the CPU that the packets are for.
        OFFERS: PerCpuArray<ledger::Offers>, ONE_PER_CPU, in_ledger("offers", 1);
        /// By the CPU that the packets are for.
        CONGESTION: PerCpuArray<ledger::Congestion>, ONE_PER_CPU, in_ledger("congestion", 1);
        /// The packets that each pool has spilled, by spill slot.
        SPILLS: PerCpuArray<u64>, ledger::SPILL_SLOTS, in_ledger("spills", 1);
        THREADS: PerCpuArray<ledger::Thread>, 1, in_ledger("threads", 1);
        /// By [`ledger::device_pair`].
        TRANSMITS: PerCpuHashMap<ledger::Bulks>, DEVICE_SLOTS * DEVICE_SLOTS / 16, in_ledger("transmits", 1), NO_PREALLOC;
        /// By program id.
        OWNERS: HashMap<ledger::ProgramOwner>, 2 * DEVICE_SLOTS, in_ledger("owners", 1);
        /// By device index.
        ROLES: HashMap<ledger::DeviceRole>, 4 * DEVICE_SLOTS, in_ledger("roles", 1);
        /// A cache for the transmit tracepoint: two device indexes, a jiffy, and their pair of slots.
        RECENT_PAIRS: PerCpuArray<[u64; 3]>, 16, Scratch;

        FLOWS: Array<flows::Line>, flows::SECRET_LINE + 1, pinned(Flows, "table", 1), MAPPABLE;
        /// The [`flows::Sequences`] of each entry in the host's half of [`FLOWS`].
        SEQUENCES: Array<u64>, flows::SEQUENCE_SLOTS, pinned(Flows, "sequences", 1);
        /// Known sources, their recent visits, and the limits on challenges.
        SOURCES: Array<[u64; sources::LINE_WORDS]>, sources::LINES, pinned(Sources, "table", 2), MAPPABLE;
        /// By device slot.
        CHALLENGES: Array<sources::challenge::Counts>, DEVICE_SLOTS, in_ledger("challenges", 1);
        RETURN_PATHS: Array<return_paths::StoredPath>, return_paths::RETURN_PATH_SLOTS, Unpinned;
        /// By rule slot.
        THROTTLES: Array<inspection::Throttle>, RULE_SLOTS, Unpinned, MAPPABLE;
        SHARED: Array<inspection::Shared>, 1, Unpinned, MAPPABLE;
        /// Which packets each running capture wants.
        TAPS: Array<observe::Tap>, observe::TAPS as u32, Unpinned, MAPPABLE;
        SCRATCH: PerCpuArray<observe::Scratch>, 1, Scratch;
    }
    // eBPF code reaches these only through the safe functions in its module `sys::maps`.
    private {
        /// The programs that tail calls lead to.
        PROGRAMS: ProgramArray<u32>, PROGRAM_SLOTS, pinned(Entry, "programs", 1);
        /// The trie that all sets share.
        SETS: Array<trie::Cell>, VARIES, Unpinned, MAPPABLE;
        /// A devmap for each forward that broadcasts.
        BROADCASTS: ArrayOfMaps<u32>, VARIES, Unpinned;
        /// By device slot. The values are large, so only the first slots have a copy for each CPU.
        EVENTS: PerCpuArray<ledger::Events>, 64, in_ledger("events", 1);
        /// The event counters of the device slots beyond the end of [`EVENTS`].
        SHARED_EVENTS: Array<ledger::Events>, DEVICE_SLOTS, in_ledger("shared_events", 1);
        /// By [`return_paths::RouteKey`]. It has room for the old and the new prefixes side by side.
        ROUTE_CLASSES: LpmTrie<u64>, 2 * return_paths::MAX_ROUTE_PREFIXES, Unpinned, NO_PREALLOC;
        /// The parsed packet of the egress program.
        LEAVING: PerCpuArray<packet::Packet>, 1, Scratch;
        /// Packets to log, and sources to ban. It holds a few seconds of bans.
        REPORTS: RingBuf<inspection::Event>, 1 << 20, Unpinned;
        /// Captured packets. The start of the frame follows each record.
        RECORDS: RingBuf<observe::Record>, 8 << 20, Unpinned;
        SAMPLES: RingBuf<sampling::Sampled>, 1 << 20, Unpinned;
    }
    // No eBPF code names these. The loader writes the addresses of the first two into the instructions.
    daemon {
        /// Its only value holds all CPUs' contexts side by side, so its owner sets the value's size.
        CONTEXTS: Array<ContextArea>, 1, pinned(Entry, "contexts", 1), MAPPABLE;
        /// Its only value holds all banks of compiled rules, so its owner sets the value's size.
        RULES: Array<u32>, 1, Unpinned, MAPPABLE;
        /// This map and the next three record which device, rule or pool has each slot.
        DEVICE_SLOT_KEYS: Array<SlotKey>, DEVICE_SLOTS, in_ledger("device_slots", 1);
        RULE_SLOT_KEYS: Array<SlotKey>, RULE_SLOTS, in_ledger("rule_slots", 1);
        STEERING_SLOT_KEYS: Array<SlotKey>, ledger::STEERING_SLOTS, in_ledger("steering_slots", 1);
        SPILL_SLOT_KEYS: Array<SlotKey>, ledger::SPILL_SLOTS, in_ledger("spill_slots", 1);
        ORIGIN: Array<ledger::Origin>, 1, in_ledger("origin", 1);
    }
}
