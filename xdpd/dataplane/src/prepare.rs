//! Works out what a swap needs, and orders what would take long to make.
//!
//! Edits go on while an order is being built, so each attempt checks again that the parts still fit.

use std::mem::take;
use std::sync::Arc;
use std::task::{Poll, ready};

use xdpd_compile::{CompiledRules, Pace, Placement};
use xdpd_policy::error::{Context, Result, error};
use xdpd_policy::{Match, Policy, Sets};

use super::binding::{Binding, SetMap, SetsHandle, Tables, build_sets};
use super::callees::Callees;
use super::lease::Lease;
use super::live::{Compiled, Dataplane, Goal, Parts, Wait};
use super::slots::SlotKeys;
use super::wiring::Wiring;

/// So many edits of a table, and the compiling of so many values, take a few milliseconds.
const QUICK_EDITS: usize = 1024;
const QUICK_VALUES: usize = 8192;
/// A table that has not caught up with the edits after so many rounds makes them wait.
const MAX_ROUNDS: u32 = 6;

/// A swap that is ready to be made, and will not take long.
pub struct Plan {
    pub(super) wiring: Wiring,
    pub(super) keys: SlotKeys,
    pub(super) compiled: Compiled,
    pub(super) callees: Callees,
    /// Absent if the table in force stays.
    pub(super) sets: Option<SetMap>,
    pub(super) binding: Arc<Binding>,
    pub(super) bank: Lease,
}

impl Dataplane {
    /// While this is pending, [`Self::take_wait`] says what for.
    pub fn prepare(&mut self, goal: &Goal<'_>) -> Poll<Result<Plan>> {
        let mut parts = std::mem::replace(&mut self.parts, Ok(Parts::default()))?;
        let plan = self.prepare_with(goal, &mut parts);
        self.parts = Ok(parts);
        plan
    }

    pub fn take_wait(&mut self) -> Option<Wait> {
        self.wait.take()
    }

    /// Takes the outcome of an order.
    pub fn accept(&mut self, parts: Result<Parts>) {
        self.parts = parts;
    }

    /// Takes a table that was built for the next swap. It may lack the latest edits.
    pub fn accept_sets(&mut self, table: SetMap) {
        self.accept(Ok(Parts { sets: Some(table), ..Parts::default() }));
    }

    /// Has a turn's own slow work done as an order, which the turn then waits for.
    pub fn order_work(&mut self, work: impl FnOnce() + Send + 'static) {
        let _: Poll<()> = self.order(&mut Parts::default(), |_| {
            work();
            Ok(())
        });
    }

    pub fn is_preparing(&self) -> bool {
        !matches!(&self.parts, Ok(Parts { sets: None, rules: None, binding: None, callees, .. }) if callees.is_empty())
    }

    /// Lets go of what was built for a change that is over.
    pub fn abandon(&mut self) {
        if self.is_preparing() {
            let parts =
                std::mem::replace(&mut self.parts, Ok(Parts::default())).unwrap_or_default();
            self.retire_unused(parts.binding, Box::new((parts.sets, parts.rules)));
        }
    }

    fn order<T>(
        &mut self,
        parts: &mut Parts,
        build: impl FnOnce(&mut Parts) -> Result<()> + Send + 'static,
    ) -> Poll<T> {
        let mut parts = take(parts);
        self.wait = Some(Wait::Build(Box::new(move || build(&mut parts).map(|()| parts))));
        Poll::Pending
    }

    fn wait_for_grace<T>(&mut self) -> Poll<T> {
        self.wait = Some(Wait::Grace);
        Poll::Pending
    }

    fn prepare_with(&mut self, goal: &Goal<'_>, parts: &mut Parts) -> Poll<Result<Plan>> {
        ready!(self.prepare_sets(goal, parts));
        let (wiring, keys) = (Wiring::of(goal.policy, goal.host), SlotKeys::of(goal.policy));
        let in_force = self.live.as_ref().map(|live| &live.callees);
        parts.callees = Callees::of(goal.policy, &self.kernel, [Some(&parts.callees), in_force])?;
        if goal.is_requested {
            parts.callees.check_new(in_force)?;
        }
        let placement = match self.place(goal.policy, &wiring, &keys) {
            Err(_) if self.has_retired() => return self.wait_for_grace(),
            placement => Arc::new(Placement { program_slots: parts.callees.slots(), ..placement? }),
        };
        let compiled = ready!(self.prepare_rules(goal.policy, placement, parts))?;

        let new = parts
            .binding
            .clone()
            .filter(|binding| self.can_serve(binding, &compiled, &wiring, parts));
        let binding = new.or_else(|| self.reusable_binding(goal, &compiled, &wiring, parts));
        match binding.as_ref().map(|binding| binding.tables.rules.lease_bank()).zip(binding) {
            Some((Some(bank), binding)) => {
                parts.binding.take_if(|it| Arc::ptr_eq(it, &binding));
                Poll::Ready(Ok(Plan {
                    wiring,
                    keys,
                    compiled,
                    callees: take(&mut parts.callees),
                    sets: parts.sets.take(),
                    binding,
                    bank,
                }))
            }
            Some((None, _)) if self.has_retired() => {
                parts.rules = Some(compiled);
                self.wait_for_grace()
            }
            _ => {
                let kernel = self.kernel.clone();
                self.order(parts, move |parts| {
                    let (rules, sets) = (&compiled.rules, compiled.sets.clone());
                    let tables = Tables::create(&kernel, rules, sets, &wiring.broadcasts)?;
                    parts.binding =
                        Some(Arc::new(Binding::load(&kernel, tables, rules, &compiled.placement)?));
                    parts.rules = Some(compiled);
                    Ok(())
                })
            }
        }
    }

    /// Ready once the table in `parts`, or else the one in force, has the goal's entries.
    fn prepare_sets(&mut self, goal: &Goal<'_>, parts: &mut Parts) -> Poll<()> {
        let is_current = match (&mut parts.sets, &mut self.live) {
            (Some(table), _) if parts.rounds >= MAX_ROUNDS => {
                catch_up(table, goal.sets, usize::MAX, Pace::Patient)
            }
            (Some(table), _) => catch_up(table, goal.sets, QUICK_EDITS, Pace::Quick),
            // Edits of nothing are harmless, even if the change then fails.
            (None, Some(live)) => {
                !goal.renews_sets && catch_up(&mut live.sets, goal.sets, 0, Pace::Quick)
            }
            (None, None) => false,
        };
        if is_current {
            return Poll::Ready(());
        }
        let sets = goal.sets.clone();
        self.order(parts, move |parts| {
            parts.rounds += 1;
            parts.sets.take_if(|table| !catch_up(table, &sets, usize::MAX, Pace::Patient));
            if parts.sets.is_none() {
                parts.sets = Some(build_sets(&sets)?);
            }
            Ok(())
        })
    }

    fn table<'a>(&'a self, parts: &'a Parts) -> Option<&'a SetMap> {
        parts.sets.as_ref().or(self.live.as_ref().map(|live| &live.sets))
    }

    fn prepare_rules(
        &mut self,
        policy: &Arc<Policy>,
        placement: Arc<Placement>,
        parts: &mut Parts,
    ) -> Poll<Result<Compiled>> {
        let earlier = parts.rules.take();
        let table = self.table(parts).ok_or_else(|| error!(Failed, "there is no table of sets"))?;
        let still_fits = |it: &Compiled| {
            it.sets.is_of(table)
                && it.rules.class_rows.have_room_for(&table.classes)
                && it.placement == placement
                && it.policy == *policy
        };
        if let Some(compiled) = earlier.filter(still_fits) {
            return Poll::Ready(Ok(compiled));
        }
        let matches = policy.rules.iter().flat_map(|rule| &rule.matches);
        let values = policy.rules.len() + matches.map(Match::size).sum::<usize>();
        // Each CPU of a pool is scored for every bucket.
        let members: usize = placement
            .pools
            .values()
            .map(Vec::len)
            .chain(placement.forwards.values().map(Vec::len))
            .sum();
        let is_quick = values + table.classes.masks.len() + members * 64 <= QUICK_VALUES;
        let (policy, sets, classes) =
            (policy.clone(), SetsHandle::of(table), table.classes.clone());
        let compile = move || {
            let rules = CompiledRules::of(&policy, &placement, &classes)?;
            Ok(Compiled { policy, placement, sets, rules })
        };
        if is_quick {
            return Poll::Ready(compile());
        }
        self.order(parts, move |parts| compile().map(|compiled| parts.rules = Some(compiled)))
    }

    fn can_serve(
        &self,
        binding: &Binding,
        compiled: &Compiled,
        wiring: &Wiring,
        parts: &Parts,
    ) -> bool {
        let (tables, interfaces) = (&binding.tables, &compiled.rules.interfaces);
        self.table(parts).is_some_and(|table| tables.sets.is_of(table))
            && tables.rules.suits(&compiled.rules)
            && binding.counters.have_room_for(&compiled.placement)
            && tables.broadcasts.fit(&wiring.broadcasts)
            && interfaces.iter().all(|(name, it)| binding.stages(name, it.1).is_some())
    }

    /// A selector and a program cannot change in one step, so no link may need another program.
    fn reusable_binding(
        &self,
        goal: &Goal<'_>,
        compiled: &Compiled,
        wiring: &Wiring,
        parts: &Parts,
    ) -> Option<Arc<Binding>> {
        let live = self.live.as_ref()?;
        let keeps_its_programs = |(name, &(_, uses)): (_, &(u32, _))| {
            let stages = live.binding.stages(name, uses);
            let own = self
                .links
                .get(name)
                .or_else(|| self.links.values().find(|link| link.holds(goal.host.device(name))));
            match stages {
                Some(Ok(stages)) => own.is_none_or(|link| !link.runs_other_than(stages)),
                _ => goal.host.device(name).is_none(),
            }
        };
        let is_reusable = self.can_serve(&live.binding, compiled, wiring, parts)
            && live.binding.tables.broadcasts.are_whole()
            // An interface that leaves loses its pinned map, and would get another on its return.
            && live.binding.socket_owners().all(|name| compiled.rules.interfaces.contains_key(name))
            && compiled.rules.interfaces.iter().all(keeps_its_programs);
        is_reusable.then(|| live.binding.clone())
    }

    fn place(&mut self, policy: &Policy, wiring: &Wiring, keys: &SlotKeys) -> Result<Placement> {
        let ledger = &self.kernel.ledger;
        let device_slots = (self.device_slots)
            .claim(&ledger.device_slots, &keys.devices, |slot| ledger.retire_device(slot))
            .context("cannot set up the interfaces' counters")?;
        let rule_slots = (self.rule_slots)
            .claim(&ledger.rule_slots, &keys.rules, |slot| ledger.clear_rule(slot))
            .context("cannot set up the rules' counters")?;
        let devices = policy.devices();
        self.device_names
            .extend(keys.devices.iter().copied().zip(devices.iter().copied().cloned()));
        self.device_names.retain(|key, _| self.device_slots.taken.contains_key(key));
        let clear = |slot| {
            ledger.steering.clear(slot);
            Ok(())
        };
        let steering_slots = (self.steering_slots)
            .claim(&ledger.steering_slots, &keys.pools, clear)
            .context("cannot set up the adaptive pools")?;
        let spill_slots = (self.spill_slots)
            .claim(&ledger.spill_slots, &keys.spills, |slot| ledger.spills.set(slot, &[]))
            .context("cannot set up the pools' counters")?;
        let pools = policy.adaptive_pools().map(|(name, _)| name.clone());
        Ok(Placement {
            device_slots: devices.into_iter().cloned().zip(device_slots).collect(),
            steering_slots: pools.zip(steering_slots).collect(),
            spill_slots: policy.spilling_pools().cloned().zip(spill_slots).collect(),
            rule_slots,
            ..wiring.placement()
        })
    }
}

/// Unless `most` is zero, no packet may be reading the table: new classes get no rows.
fn catch_up(table: &mut SetMap, sets: &Sets, most: usize, pace: Pace) -> bool {
    let edits = table.edits_towards(sets, most);
    edits.is_some_and(|edits| table.edit(sets, &edits, pace, |_| Ok(())).is_ok())
}
