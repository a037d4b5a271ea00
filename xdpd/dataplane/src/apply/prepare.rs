//! Works out what a swap needs, and hands the slow parts to another thread to build.
//!
//! The engine goes on editing single set entries while a part is being built, so each attempt
//! checks again that the finished parts still fit.

use std::mem::{replace, take};
use std::sync::Arc;
use std::task::{Poll, ready};

use xdpd_compile::{CompiledRules, Interfaces, Pace, Placement};
use xdpd_policy::error::{Result, error};
use xdpd_policy::{DeviceName, Match, Policy, Sets};

use super::live::Live;
use super::placer::Placer;
use super::retire::Retired;
use crate::attach::{Attachments, Goal, Wiring};
use crate::load::callees::Callees;
use crate::load::kernel::Kernel;
use crate::load::programs::Programs;
use crate::load::tables::Tables;
use crate::resources::lease::Lease;
use crate::resources::sets::{SetMap, SetsHandle, build_sets};
use crate::resources::slots::SlotKeys;

/// Editing this many entries, or compiling this many values, takes a few milliseconds. Larger jobs
/// go to another thread.
const QUICK_EDITS: usize = 1024;
const QUICK_VALUES: usize = 8192;
/// If a new table of sets still lacks many edits after this many rounds, the engine's own thread
/// applies them, so that no further edit can arrive meanwhile.
const MAX_ROUNDS: u32 = 6;

/// Everything that a swap needs, so that the swap itself is quick.
pub struct Plan {
    pub(super) wiring: Wiring,
    pub(super) keys: SlotKeys,
    pub(super) compiled: Compiled,
    pub(super) callees: Callees,
    /// `None` if the table in force stays.
    pub(super) sets: Option<SetMap>,
    pub(super) programs: Arc<Programs>,
    pub(super) standby: Option<Arc<Programs>>,
    pub(super) bank: Lease,
}

/// Compiled rules, and what they were compiled from.
pub struct Compiled {
    policy: Arc<Policy>,
    sets: SetsHandle,
    pub placement: Arc<Placement>,
    pub rules: CompiledRules,
}

/// The slow parts of a change, as far as they have been built.
#[derive(Default)]
pub struct BuiltParts {
    pub(super) sets: Option<SetMap>,
    /// How many times `sets` has been sent to the other thread to catch up with edits.
    rounds: u32,
    rules: Option<Compiled>,
    programs: Option<Arc<Programs>>,
    standby: Option<Arc<Programs>>,
    callees: Callees,
}

/// A job that builds the next part. It can run on any thread.
pub type BuildJob = Box<dyn FnOnce() -> Result<BuiltParts> + Send>;

/// Why a change cannot be made yet.
pub enum Wait {
    /// Run this job, and pass its result to `Dataplane::accept`.
    Build(BuildJob),
    /// Wait until `Dataplane::reap` returns true.
    Grace,
}

/// The change that is being prepared, if any.
pub struct Preparation {
    /// An error here says why the last build job failed.
    pub parts: Result<BuiltParts>,
    pub wait: Option<Wait>,
}

impl Default for Preparation {
    fn default() -> Self {
        Self { parts: Ok(BuiltParts::default()), wait: None }
    }
}

/// The dataplane as it is before the change.
pub struct Present<'a> {
    pub kernel: &'a Arc<Kernel>,
    pub live: Option<&'a mut Live>,
    pub placer: &'a mut Placer,
    pub attachments: &'a Attachments,
    /// Whether waiting for a grace period could free slots or banks.
    pub has_retired: bool,
}

impl Preparation {
    pub fn advance(&mut self, goal: &Goal<'_>, present: Present<'_>) -> Poll<Result<Plan>> {
        let parts = replace(&mut self.parts, Ok(BuiltParts::default()))?;
        let mut attempt = Attempt { goal, present, parts, wait: &mut self.wait };
        let plan = attempt.plan();
        self.parts = Ok(attempt.parts);
        plan
    }

    pub fn has_parts(&self) -> bool {
        !matches!(&self.parts, Ok(BuiltParts { sets: None, rules: None, programs: None, standby: None, callees, .. }) if callees.is_empty())
    }

    /// Returns the unused parts for cleanup: even unused programs hold slots, and may have pins.
    pub fn abandon(&mut self) -> Option<Retired> {
        let parts =
            self.has_parts().then(|| replace(&mut self.parts, Ok(BuiltParts::default())))?;
        let BuiltParts { sets, rules, programs, standby, .. } = parts.unwrap_or_default();
        let programs = programs.or(standby);
        let bulk = vec![Box::new((sets, rules)) as _];
        Some(Retired { is_rewired: programs.is_some(), programs, bulk, ..Retired::default() })
    }
}

/// What programs are loaded for.
enum Purpose {
    Links,
    /// To wait for the guard's first rule.
    Standby,
}

/// One attempt to make a plan from the parts that have been built so far.
struct Attempt<'a, 'p> {
    goal: &'a Goal<'a>,
    present: Present<'p>,
    parts: BuiltParts,
    wait: &'a mut Option<Wait>,
}

impl Attempt<'_, '_> {
    fn plan(&mut self) -> Poll<Result<Plan>> {
        ready!(self.prepare_sets());
        let Goal { policy, host, is_requested, .. } = *self.goal;
        let kernel = self.present.kernel;
        let (wiring, keys) = (Wiring::of(policy, host), SlotKeys::of(policy));
        let in_force = self.present.live.as_ref().map(|live| &live.callees);
        self.parts.callees = Callees::of(policy, kernel, [Some(&self.parts.callees), in_force])?;
        if is_requested {
            self.parts.callees.check_new(in_force)?;
        }
        let placement = match self.present.placer.place(&kernel.ledger, policy, &wiring, &keys) {
            Err(_) if self.present.has_retired => return self.wait_for_grace(),
            placement => Placement { program_slots: self.parts.callees.slots(), ..placement? },
        };
        let compiled = ready!(self.prepare_rules(Arc::new(placement)))?;

        let interfaces = &compiled.rules.interfaces;
        let in_waiting = self.present.live.as_ref().and_then(|live| live.standby.clone());
        let programs = (self.parts.programs.clone())
            .filter(|new| self.can_serve(new, &compiled, &wiring, interfaces))
            .or_else(|| self.reusable_programs(&compiled, &wiring))
            .or(in_waiting.filter(|old| self.can_serve_again(old, &compiled, &wiring, interfaces)));
        let Some(programs) = programs else {
            return self.order_programs(compiled, wiring, Purpose::Links);
        };
        let standby = self.standby_beside(&programs, &compiled, &wiring);
        if standby.is_none() && compiled.rules.under_attack.is_some() {
            return self.order_programs(compiled, wiring, Purpose::Standby);
        }
        match programs.tables.rules.lease_bank() {
            Some(bank) => {
                self.parts.programs.take_if(|new| Arc::ptr_eq(new, &programs));
                self.parts.standby = None;
                let (callees, sets) = (take(&mut self.parts.callees), self.parts.sets.take());
                let plan = Plan { wiring, keys, compiled, callees, sets, programs, standby, bank };
                Poll::Ready(Ok(plan))
            }
            None if self.present.has_retired => {
                self.parts.rules = Some(compiled);
                self.wait_for_grace()
            }
            None => self.order_programs(compiled, wiring, Purpose::Links),
        }
    }

    fn order_programs<T>(
        &mut self,
        compiled: Compiled,
        wiring: Wiring,
        purpose: Purpose,
    ) -> Poll<T> {
        let kernel = self.present.kernel.clone();
        self.order(move |parts| {
            let (rules, sets) = (&compiled.rules, compiled.sets.clone());
            let (part, interfaces) = match (purpose, &rules.under_attack) {
                (Purpose::Standby, Some(under_attack)) => (&mut parts.standby, under_attack),
                _ => (&mut parts.programs, &rules.interfaces),
            };
            let tables = Tables::create(&kernel, rules, sets, &wiring.broadcasts)?;
            let programs = Programs::load(&kernel, tables, interfaces, &compiled.placement)?;
            *part = Some(Arc::new(programs));
            parts.rules = Some(compiled);
            Ok(())
        })
    }

    fn order<T>(
        &mut self,
        build: impl FnOnce(&mut BuiltParts) -> Result<()> + Send + 'static,
    ) -> Poll<T> {
        let mut parts = take(&mut self.parts);
        *self.wait = Some(Wait::Build(Box::new(move || build(&mut parts).map(|()| parts))));
        Poll::Pending
    }

    fn wait_for_grace<T>(&mut self) -> Poll<T> {
        *self.wait = Some(Wait::Grace);
        Poll::Pending
    }

    /// Returns `Ready` once the new policy's table of sets has all of the goal's entries.
    fn prepare_sets(&mut self) -> Poll<()> {
        let Goal { sets, renews_sets, .. } = *self.goal;
        let is_current = match (&mut self.parts.sets, &mut self.present.live) {
            (Some(table), _) if self.parts.rounds >= MAX_ROUNDS => {
                catch_up(table, sets, usize::MAX, Pace::Patient)
            }
            (Some(table), _) => catch_up(table, sets, QUICK_EDITS, Pace::Quick),
            // Reuse the table in force only if it needs no edit, because packets would see the
            // edits even if the change then failed.
            (None, Some(live)) => !renews_sets && catch_up(&mut live.sets, sets, 0, Pace::Quick),
            (None, None) => false,
        };
        if is_current {
            return Poll::Ready(());
        }
        let sets = sets.clone();
        self.order(move |parts| {
            parts.rounds += 1;
            parts.sets.take_if(|table| !catch_up(table, &sets, usize::MAX, Pace::Patient));
            if parts.sets.is_none() {
                parts.sets = Some(build_sets(&sets)?);
            }
            Ok(())
        })
    }

    /// The table of sets that the new policy will use.
    fn table(&self) -> Option<&SetMap> {
        self.parts.sets.as_ref().or(self.present.live.as_ref().map(|live| &live.sets))
    }

    fn prepare_rules(&mut self, placement: Arc<Placement>) -> Poll<Result<Compiled>> {
        let policy = self.goal.policy.clone();
        let earlier = self.parts.rules.take();
        let table = self.table().ok_or_else(|| error!(Failed, "there is no table of sets"))?;
        let still_fits = |earlier: &Compiled| {
            earlier.sets.is_of(table)
                && earlier.rules.class_rows.have_room_for(&table.classes)
                && earlier.placement == placement
                && earlier.policy == policy
        };
        if let Some(compiled) = earlier.filter(still_fits) {
            return Poll::Ready(Ok(compiled));
        }
        let matches = policy.rules.iter().flat_map(|rule| &rule.matches);
        let values = policy.rules.len() + matches.map(Match::size).sum::<usize>();
        // A pool's CPU or a `forward:` target's device counts as 64 values, because the compiler
        // scores it for every hash bucket.
        let members = placement.pools.values().map(Vec::len).sum::<usize>()
            + placement.forwards.values().map(Vec::len).sum::<usize>();
        let is_quick = values + table.classes.masks.len() + members * 64 <= QUICK_VALUES;
        let (sets, classes) = (SetsHandle::of(table), table.classes.clone());
        let compile = move || {
            let rules = CompiledRules::of(&policy, &placement, &classes)?;
            Ok(Compiled { policy, placement, sets, rules })
        };
        if is_quick {
            return Poll::Ready(compile());
        }
        self.order(move |parts| compile().map(|compiled| parts.rules = Some(compiled)))
    }

    fn can_serve(
        &self,
        programs: &Programs,
        compiled: &Compiled,
        wiring: &Wiring,
        interfaces: &Interfaces,
    ) -> bool {
        let tables = &programs.tables;
        self.table().is_some_and(|table| tables.sets.is_of(table))
            && tables.rules.suits(&compiled.rules)
            && programs.counters.have_room_for(&compiled.placement)
            && tables.broadcasts.members == wiring.broadcasts
            && interfaces.iter().all(|(name, &(_, uses))| programs.stages(name, uses).is_some())
    }

    /// Like `can_serve`, for programs that were loaded for an earlier change.
    fn can_serve_again(
        &self,
        programs: &Programs,
        compiled: &Compiled,
        wiring: &Wiring,
        interfaces: &Interfaces,
    ) -> bool {
        self.can_serve(programs, compiled, wiring, interfaces)
            && programs.tables.broadcasts.has_all_devices()
            && programs.has_sockets_only_of(interfaces)
    }

    /// Returns loaded programs to keep in waiting while the links run `running`.
    fn standby_beside(
        &self,
        running: &Arc<Programs>,
        compiled: &Compiled,
        wiring: &Wiring,
    ) -> Option<Arc<Programs>> {
        let live = self.present.live.as_ref();
        let mut earlier = (live.iter())
            .flat_map(|live| live.standby.iter().chain([&live.programs]))
            .filter(|old| !Arc::ptr_eq(old, running))
            // The map of queue depths is unpinned when the running programs do not use it.
            .filter(|old| old.queues.is_some() == running.queues.is_some());
        let found = match &compiled.rules.under_attack {
            Some(needs) => (self.parts.standby.as_ref())
                .filter(|new| self.can_serve(new, compiled, wiring, needs))
                .or_else(|| earlier.find(|old| self.can_serve_again(old, compiled, wiring, needs))),
            None if self.goal.policy.guard_rules() == 0 => None,
            None => earlier.find(|old| {
                old.has_sockets_only_of(&compiled.rules.interfaces)
                    && old.watches_egress()
                    && self.table().is_some_and(|table| old.tables.sets.is_of(table))
            }),
        };
        found.cloned()
    }

    /// Returns the programs in force, if they can run the new policy too. Every link must keep its
    /// current program, because a link's selector and program cannot change in one atomic step.
    fn reusable_programs(&self, compiled: &Compiled, wiring: &Wiring) -> Option<Arc<Programs>> {
        let programs = &self.present.live.as_ref()?.programs;
        let (links, host) = (&self.present.attachments.links, self.goal.host);
        let interfaces = &compiled.rules.interfaces;
        let keeps_its_programs = |(name, &(_, uses)): (&DeviceName, &(u32, _))| {
            let renamed = || links.values().find(|link| link.holds(host.device(name)));
            let link = links.get(name).or_else(renamed);
            match programs.stages(name, uses) {
                Some(Ok(stages)) => link.is_none_or(|link| !link.runs_other_than(stages)),
                _ => host.device(name).is_none(),
            }
        };
        let is_reusable = self.can_serve_again(programs, compiled, wiring, interfaces)
            && interfaces.iter().all(keeps_its_programs);
        is_reusable.then(|| programs.clone())
    }
}

/// Edits a table until it equals `sets`. Returns false if that takes more than `max_edits`. Pass
/// zero for the table in force, as these edits do not add new combinations of sets to the banks.
fn catch_up(table: &mut SetMap, sets: &Sets, max_edits: usize, pace: Pace) -> bool {
    let edits = table.edits_towards(sets, max_edits);
    edits.is_some_and(|edits| table.edit(sets, &edits, pace, |_| Ok(())).is_ok())
}
