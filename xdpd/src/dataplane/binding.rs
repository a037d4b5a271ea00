//! The policy's programs, and the maps that they are bound to. Making these is slow, and needs
//! nothing of the engine.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use xdpd_abi::ledger::{Outcomes, Traffic};
use xdpd_abi::settings::{IpsecSettings, Settings, Uses};
use xdpd_abi::tables::ActionKind;
use xdpd_abi::trie::{Cell, Root};
use xdpd_compile::{CompiledRules, Placement, SetTable};
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Name, Sets};

use super::banks::RuleMap;
use super::broadcasts::Broadcasts;
use super::dispatch::Dispatch;
use super::lease::Lease;
use super::ledger::Ledger;
use super::loader::{Loader, Program, load_xdp};
use super::{offsets, pins};
use crate::sys::bpf::Map;
use crate::sys::mapped::MappedArray;

/// The sets' trie in a map of its own.
pub type SetMap = SetTable<MappedArray>;

pub fn build_sets(sets: &Sets) -> Result<SetMap> {
    SetTable::build(sets, |cells| {
        let map = MappedArray::create("xdpd_sets", size_of::<Cell>() as u32, cells);
        map.context(format_args!("cannot get {} MiB for the sets", (cells >> 15) + 1))
    })
}

/// What any thread needs to load programs.
pub struct Kernel {
    pub loader: Loader,
    pub ledger: Arc<Ledger>,
    pub dispatch: Arc<Dispatch>,
    /// The folder of the AF_XDP maps.
    pub sockets: PathBuf,
    /// The folder of the programs that others have pinned.
    pub callees: PathBuf,
    pub secret: [u64; 3],
    /// Looked up when a policy first routes.
    pub ipsec: OnceLock<Result<IpsecSettings>>,
}

impl Kernel {
    pub fn pin_of_program(&self, name: &Name) -> PathBuf {
        self.callees.join(pins::pin_name(name))
    }
}

/// All that a program needs of a table of sets.
#[derive(Clone)]
pub struct SetsHandle {
    map: Arc<OwnedFd>,
    roots: [Root; 2],
}

impl SetsHandle {
    pub fn of(table: &SetMap) -> Self {
        Self { map: table.arena.words.handle().clone(), roots: table.roots }
    }

    pub fn is_of(&self, table: &SetMap) -> bool {
        Arc::ptr_eq(&self.map, table.arena.words.handle())
    }
}

pub struct Tables {
    pub rules: RuleMap,
    pub sets: SetsHandle,
    pub broadcasts: Broadcasts,
}

impl Tables {
    /// The banks are still empty.
    pub fn create(
        kernel: &Kernel,
        rules: &CompiledRules,
        sets: SetsHandle,
        broadcasts: &[Vec<u32>],
    ) -> Result<Self> {
        let broadcasts = Broadcasts::create(broadcasts).context("cannot set up a broadcast")?;
        Ok(Self { rules: RuleMap::for_rules(rules, kernel.secret)?, sets, broadcasts })
    }

    /// By their names in the object.
    pub fn maps(&self) -> Vec<(&'static str, BorrowedFd<'_>)> {
        let broadcasts = self.broadcasts.outer.iter().map(|map| ("BROADCASTS", map.as_fd()));
        broadcasts.chain([("SETS", self.sets.map.as_fd())]).collect()
    }

    pub fn settings(&self, kernel: &Kernel, uses: Uses) -> Settings {
        let routes = uses.actions[ActionKind::Route as usize] != 0;
        let ipsec = routes.then(|| kernel.ipsec.get_or_init(offsets::of_ipsec).clone().ok());
        let (tables, ipsec) =
            (self.rules.settings(self.sets.roots), ipsec.flatten().unwrap_or_default());
        Settings { uses, tables, ipsec, ..Settings::default() }
    }
}

/// Where a binding's programs count.
pub struct CounterMaps {
    outcomes: Arc<Map<Outcomes>>,
    rule_traffic: Arc<Map<Traffic>>,
}

impl CounterMaps {
    /// The slots that a placement needs for its devices, and for its rules.
    fn needs(placement: &Placement) -> [u32; 2] {
        [placement.device_slots.values().max(), placement.rule_slots.iter().max()]
            .map(|last| last.map_or(0, |last| last + 1))
    }

    fn with_room_for(placement: &Placement, ledger: &Ledger) -> Result<Self> {
        let [devices, rules] = Self::needs(placement);
        let outcomes = ledger.outcomes.with_room_for(devices)?;
        Ok(Self { outcomes, rule_traffic: ledger.rule_traffic.with_room_for(rules)? })
    }

    pub fn have_room_for(&self, placement: &Placement) -> bool {
        let [devices, rules] = Self::needs(placement);
        devices <= self.outcomes.shape.entries && rules <= self.rule_traffic.shape.entries
    }
}

/// Interfaces of one variant share their programs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    uses: Uses,
    /// AF_XDP sockets are in a map for each interface.
    sockets: Option<DeviceName>,
}

impl Variant {
    pub fn of(interface: &DeviceName, uses: Uses) -> Self {
        let has_sockets = uses.actions[ActionKind::Xsk as usize] != 0;
        Self { uses, sockets: has_sockets.then(|| interface.clone()) }
    }
}

pub struct Stages {
    pub plain: Program,
    pub general: Program,
    _general_slot: Lease,
}

impl Stages {
    fn load(
        kernel: &Kernel,
        tables: &Tables,
        counters: &CounterMaps,
        variant: &Variant,
    ) -> Result<Self> {
        let buckets = (variant.uses.limits != 0).then(|| kernel.ledger.buckets()).transpose()?;
        let sockets = variant.sockets.as_ref().map(|name| pins::socket_map(&kernel.sockets, name));
        let (sockets, mut maps) = (sockets.transpose()?, tables.maps());
        maps.push(kernel.dispatch.programs());
        maps.push(("OUTCOMES", counters.outcomes.as_fd()));
        maps.push(("RULE_TRAFFIC", counters.rule_traffic.as_fd()));
        maps.extend(buckets.iter().map(|map| ("BUCKETS", map.as_fd())));
        maps.extend(sockets.iter().map(|map| ("SOCKETS", map.as_fd())));
        let slot = kernel.dispatch.lease_stage()?;
        let (general_slot, contexts) = (slot.number(), kernel.dispatch.settings().contexts);
        let settings = Settings { general_slot, contexts, ..tables.settings(kernel, variant.uses) };
        let mut object = kernel.loader.object(&settings, &maps, &[])?;
        let general = load_xdp(&mut object, "xdpd_general")?;
        kernel.dispatch.point(slot.number(), &general).context("cannot link the programs")?;
        Ok(Self { plain: load_xdp(&mut object, "xdpd_plain")?, general, _general_slot: slot })
    }
}

/// It serves every policy with the same features, until a table has to be made anew.
pub struct Binding {
    pub tables: Arc<Tables>,
    pub counters: CounterMaps,
    /// A refusal counts only once an interface needs that variant.
    pub programs: HashMap<Variant, Result<Arc<Stages>>>,
}

impl Binding {
    pub fn load(
        kernel: &Kernel,
        tables: Tables,
        rules: &CompiledRules,
        placement: &Placement,
    ) -> Result<Self> {
        let counters = CounterMaps::with_room_for(placement, &kernel.ledger)?;
        let mut programs = HashMap::new();
        for (name, &(_, uses)) in &rules.interfaces {
            programs.entry(Variant::of(name, uses)).or_insert_with_key(|variant| {
                Stages::load(kernel, &tables, &counters, variant).map(Arc::new)
            });
        }
        Ok(Self { tables: Arc::new(tables), counters, programs })
    }

    /// The interfaces whose AF_XDP maps its programs are bound to.
    pub fn socket_owners(&self) -> impl Iterator<Item = &DeviceName> {
        self.programs.keys().filter_map(|variant| variant.sockets.as_ref())
    }

    pub fn stages(&self, interface: &DeviceName, uses: Uses) -> Option<&Result<Arc<Stages>>> {
        self.programs.get(&Variant::of(interface, uses))
    }
}
