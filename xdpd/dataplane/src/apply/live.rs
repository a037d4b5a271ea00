//! The policy that is in force, with its tables and programs.

use std::collections::BTreeMap;
use std::sync::Arc;

use xdpd_abi::ledger::Bulks;
use xdpd_abi::settings::Uses;
use xdpd_compile::{ClassRows, Interfaces, Pace, Placement};
use xdpd_lists::Prefix;
use xdpd_policy::{DeviceName, Name, Policy, Sets};

use super::reclaimer::{Reclaimer, Ticket};
use crate::attach::Wiring;
use crate::load::callees::Callees;
use crate::load::programs::Programs;
use crate::load::tables::Tables;
use crate::resources::lease::Lease;
use crate::resources::sets::SetMap;

pub struct Live {
    pub policy: Arc<Policy>,
    pub wiring: Wiring,
    pub placement: Arc<Placement>,
    pub callees: Callees,
    pub sets: SetMap,
    /// Trie cells that edits have replaced can be reused once this grace period has passed.
    pub sets_grace: Option<Ticket>,
    pub programs: Arc<Programs>,
    /// Programs that no link runs: those for the guard's rules until an attack begins, and those
    /// from before the attack while it lasts.
    pub standby: Option<Arc<Programs>>,
    pub bank: Lease,
    /// The offset of each interface's record in the bank, and the interface's feature flags.
    pub interfaces: Interfaces,
    pub class_rows: ClassRows,
    pub has_bans: bool,
    /// Each CPU's queue counters at the time this policy was put in force.
    pub queues_before: Arc<BTreeMap<u32, Bulks>>,
}

/// One interface's compiled policy, for test runs. While this lives, its bank is not reused.
pub struct CompiledInterface {
    pub interface: DeviceName,
    pub policy: Arc<Policy>,
    pub placement: Arc<Placement>,
    pub sets: Sets,
    pub(crate) tables: Arc<Tables>,
    pub(crate) bank: Lease,
    pub(crate) record: (u32, Uses),
}

impl Live {
    /// Changes single entries in the table that packets are reading. Returns whether that worked.
    pub fn edit(&mut self, sets: &Sets, edits: &[Prefix], reclaimer: &mut Reclaimer) -> bool {
        if self.sets_grace.take_if(|ticket| reclaimer.has_passed(*ticket)).is_some() {
            self.sets.arena.reclaim();
        }
        let bank = self.programs.tables.rules.bank(&self.bank);
        let cover = |classes: &_| self.class_rows.cover(bank, classes);
        let is_done = self.sets.edit(sets, edits, Pace::Quick, cover).is_ok();
        if self.sets_grace.is_none() && self.sets.arena.start_grace_period() {
            self.sets_grace = Some(reclaimer.take_ticket());
        }
        if is_done {
            self.has_bans = has_bans(sets);
        }
        is_done
    }

    pub fn compiled_interface(&self, interface: &DeviceName) -> Option<CompiledInterface> {
        Some(CompiledInterface {
            record: *self.interfaces.get(interface)?,
            interface: interface.clone(),
            policy: self.policy.clone(),
            placement: self.placement.clone(),
            sets: self.sets.contents().clone(),
            tables: self.programs.tables.clone(),
            bank: self.bank.clone(),
        })
    }
}

pub fn has_bans(sets: &Sets) -> bool {
    sets.get(&Name::block()).is_some_and(|block| !block.is_empty())
}
