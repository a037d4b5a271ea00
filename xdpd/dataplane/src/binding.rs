//! The policy's programs, and the maps that they are bound to. Making these is slow, and needs
//! nothing of the engine.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use aya::Ebpf;
use xdpd_abi::ledger::{Outcomes, Traffic};
use xdpd_abi::queues::Queue;
use xdpd_abi::settings::{IpsecSettings, ListenerSettings, Settings, Uses};
use xdpd_abi::tables::ActionKind;
use xdpd_abi::trie::{Cell, Root};
use xdpd_compile::{CompiledRules, Placement, SetTable, copy_in};
use xdpd_policy::error::{Context, Result, error};
use xdpd_policy::{DeviceName, Name, Sets};

use super::banks::RuleMap;
use super::broadcasts::Broadcasts;
use super::dispatch::Dispatch;
use super::flows::Flows;
use super::lease::Lease;
use super::ledger::Ledger;
use super::loader::{Loader, load_classifier};
use super::reports::Reports;
use super::return_paths::ReturnPaths;
use super::sampler::Sampler;
use super::stages::{Stages, Variant};
use super::{offsets, pins, queues};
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
    /// The folder of the table of flows.
    pub flows: PathBuf,
    pub secret: [u64; 3],
    /// Looked up when a policy first routes.
    pub ipsec: OnceLock<Result<IpsecSettings>>,
    /// Looked up when a policy first has cookies or `state`.
    pub listener: OnceLock<Result<ListenerSettings>>,
    /// Made when a policy first logs, bans or replies.
    pub reports: Arc<OnceLock<Reports>>,
    /// Made when a policy first needs the egress program.
    pub return_paths: OnceLock<ReturnPaths>,
    pub sampler: Arc<Sampler>,
}

impl Kernel {
    pub fn pin_of_program(&self, name: &Name) -> PathBuf {
        self.callees.join(pins::pin_name(name))
    }

    pub fn listener_if(&self, is_needed: bool) -> ListenerSettings {
        let found = is_needed.then(|| self.listener.get_or_init(offsets::of_listener));
        found.and_then(|it| it.clone().ok()).unwrap_or_default()
    }

    pub fn reports(&self) -> Result<&Reports> {
        match self.reports.get() {
            Some(reports) => Ok(reports),
            None => Reports::create().map(|new| self.reports.get_or_init(|| new)),
        }
    }

    pub fn return_paths(&self) -> Result<&ReturnPaths> {
        match self.return_paths.get() {
            Some(paths) => Ok(paths),
            None => ReturnPaths::create().map(|new| self.return_paths.get_or_init(|| new)),
        }
    }

    /// The object with the program that notes the flows and the SYN-ACKs which leave.
    pub fn egress_object(&self) -> Result<Ebpf> {
        let (flows, constants) = (Flows::open(&self.flows)?, RuleMap::without_rules(self.secret)?);
        let settings =
            Settings { tables: constants.settings(Default::default()), ..Settings::default() };
        let maps = [flows.maps(), self.return_paths()?.maps()].concat();
        let mut object = self.loader.object(&settings, &maps, &[])?;
        // The instructions name the map of constants by a descriptor, which ends here.
        load_classifier(&mut object, "xdpd_egress").map(|()| object)
    }

    pub fn mark_object(&self) -> Result<Ebpf> {
        let mut object = self.loader.object(&Settings::default(), &[], &[])?;
        load_classifier(&mut object, "xdpd_mark").map(|()| object)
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

    /// For rules that never change. Also returns their bank.
    pub fn filled(
        kernel: &Kernel,
        rules: &CompiledRules,
        sets: SetsHandle,
        broadcasts: &[Vec<u32>],
    ) -> Result<(Self, Lease)> {
        let tables = Self::create(kernel, rules, sets, broadcasts)?;
        let bank =
            tables.rules.lease_bank().ok_or_else(|| error!(Failed, "the rules have no bank"))?;
        copy_in(tables.rules.bank(&bank), &rules.words);
        Ok((tables, bank))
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
        let listener = kernel.listener_if(uses.syncookies != 0 || uses.has_state());
        Settings { uses, tables, ipsec, listener, ..Settings::default() }
    }
}

/// Where a binding's programs count.
pub struct CounterMaps {
    outcomes: Arc<Map<Outcomes>>,
    rule_traffic: Arc<Map<Traffic>>,
    rule_limited: Option<Arc<Map<u64>>>,
}

impl CounterMaps {
    /// The slots that a placement needs for its devices, and for its rules.
    fn needs(placement: &Placement) -> [u32; 2] {
        [placement.device_slots.values().max(), placement.rule_slots.iter().max()]
            .map(|last| last.map_or(0, |last| last + 1))
    }

    fn with_room_for(placement: &Placement, has_limits: bool, ledger: &Ledger) -> Result<Self> {
        let [devices, rules] = Self::needs(placement);
        let rule_limited = has_limits.then(|| ledger.rule_limited_or_new()?.with_room_for(rules));
        Ok(Self {
            outcomes: ledger.outcomes.with_room_for(devices)?,
            rule_traffic: ledger.rule_traffic.with_room_for(rules)?,
            rule_limited: rule_limited.transpose()?,
        })
    }

    /// By their names in the object.
    pub fn maps(&self) -> impl Iterator<Item = (&'static str, BorrowedFd<'_>)> {
        let limited = self.rule_limited.iter().map(|map| ("RULE_LIMITED", map.as_fd()));
        limited.chain([
            ("OUTCOMES", self.outcomes.as_fd()),
            ("RULE_TRAFFIC", self.rule_traffic.as_fd()),
        ])
    }

    pub fn have_room_for(&self, placement: &Placement) -> bool {
        let [devices, rules] = Self::needs(placement);
        devices <= self.outcomes.shape.entries
            && rules <= self.rule_traffic.shape.entries
            && self.rule_limited.as_ref().is_none_or(|map| rules <= map.shape.entries)
    }
}

/// It serves every policy with the same features, until a table has to be made anew.
pub struct Binding {
    pub tables: Arc<Tables>,
    pub counters: CounterMaps,
    /// If a pool needs their depths. Without them, it works as any other does.
    pub queues: Option<Result<Map<Queue>>>,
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
        let has_limits = rules.interfaces.values().any(|(_, uses)| uses.limits != 0);
        let counters = CounterMaps::with_room_for(placement, has_limits, &kernel.ledger)?;
        let has_flows = rules.interfaces.values().any(|(_, uses)| uses.has_state());
        let has_queues = rules.interfaces.values().any(|(_, uses)| uses.queues != 0);
        let queues = has_queues.then(|| queues::watch(kernel));
        let mut programs = HashMap::new();
        for (name, &(_, uses)) in &rules.interfaces {
            programs.entry(Variant::of(name, uses)).or_insert_with_key(|variant| {
                let sample = kernel.sampler.stage(kernel, has_flows)?;
                let queues = queues.as_ref().and_then(|it| it.as_ref().ok());
                Stages::load(kernel, &tables, &counters, queues, variant, sample).map(Arc::new)
            });
        }
        Ok(Self { tables: Arc::new(tables), counters, queues, programs })
    }

    /// The interfaces whose AF_XDP maps its programs are bound to.
    pub fn socket_owners(&self) -> impl Iterator<Item = &DeviceName> {
        self.programs.keys().filter_map(|variant| variant.sockets.as_ref())
    }

    pub fn watches_egress(&self) -> bool {
        self.programs.keys().any(|variant| variant.uses.watches_egress())
    }

    pub fn stages(&self, interface: &DeviceName, uses: Uses) -> Option<&Result<Arc<Stages>>> {
        self.programs.get(&Variant::of(interface, uses))
    }
}
