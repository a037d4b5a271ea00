//! Puts a prepared policy in force: fills a bank, adds the redirect targets, and switches each link.

use std::sync::Arc;

use xdpd_abi::tables::Selector;
use xdpd_compile::{CompiledRules, copy_in};
use xdpd_policy::error::{Context, Result, error};

use super::live::{Live, has_bans};
use super::placer::Placer;
use super::prepare::{Compiled, Plan};
use super::retire::{Retired, Retirement};
use crate::attach::{Attachments, Destination, Goal, Target};
use crate::load::kernel::Kernel;
use crate::observe::Observer;
use crate::resources::flows::Flows;
use crate::resources::steering::SteeredPool;

/// Sets the flags in the links' selectors that turn on ban checks, captures and sampling.
#[derive(Clone, Copy)]
pub struct Selectors<'a> {
    pub kernel: &'a Kernel,
    pub observer: &'a Observer,
}

impl Selectors<'_> {
    fn with_flags(self, selector: Selector, has_bans: bool, device_slot: u32) -> Selector {
        let flags = (u32::from(has_bans) * Selector::BANS)
            | (u32::from(self.observer.watches(device_slot)) * Selector::OBSERVED)
            | (u32::from(self.kernel.sampler.is_on()) * Selector::SAMPLED);
        Selector(selector.0 | flags)
    }

    /// Rewrites each link's [`Selector`], which holds its flags and points to the active rules.
    pub fn refresh(self, live: &Live, attachments: &Attachments) {
        let rules = &live.programs.tables.rules;
        for (name, &(offset, _)) in &live.interfaces {
            let Some(link) = attachments.links.get(name) else { continue };
            let slot = live.placement.device_slots[name];
            let selector = self.with_flags(rules.selector(&live.bank, offset), live.has_bans, slot);
            rules.select(&link.entry.lease, selector);
        }
    }
}

/// The parts of the dataplane that a swap works on.
pub struct Swap<'a> {
    pub kernel: &'a Kernel,
    pub observer: &'a Observer,
    pub placer: &'a mut Placer,
    pub attachments: &'a mut Attachments,
    pub retirement: &'a mut Retirement,
    pub live: &'a mut Option<Live>,
}

impl Swap<'_> {
    pub fn run(self, goal: &Goal<'_>, plan: Plan) -> Result<()> {
        let Plan { wiring, keys, compiled, callees, sets, programs, standby, bank } = plan;
        let Compiled {
            placement,
            rules: CompiledRules { words, interfaces, mut class_rows, .. },
            ..
        } = compiled;
        let (kernel, ledger) = (self.kernel, &self.kernel.ledger);
        let rules = &programs.tables.rules;
        let table = sets.as_ref().or(self.live.as_ref().map(|live| &live.sets));
        copy_in(rules.bank(&bank), &words);
        table
            .and_then(|table| class_rows.cover(rules.bank(&bank), &table.classes).ok())
            .ok_or_else(|| error!(Failed, "the rules do not fit the table of sets"))?;

        let sources = wiring.learns_sources.then(|| kernel.open_sources()).transpose()?;
        let slots = &placement.device_slots;
        let pools = SteeredPool::all_of(goal.policy, &placement);
        let is_rewired = self.live.as_ref().is_none_or(|live| {
            // An unattached interface was removed from the tracepoints' map, so add it again.
            self.attachments.unattached.keys().any(|name| wiring.ingress.contains_key(name))
                || (&live.wiring, &live.placement.device_slots) != (&wiring, slots)
                || !live.interfaces.keys().eq(interfaces.keys())
                || *ledger.steering.pools.lock() != pools
                || wiring.lost_a_device(ledger, slots)
        });
        let add_targets = || {
            if is_rewired {
                wiring.add_to(ledger, slots).context("cannot add a redirect target")?;
                wiring
                    .set_route_egresses(ledger, goal.host)
                    .context("cannot add a route's device")?;
                ledger.steering.set_pools(pools);
            }
            Ok(())
        };
        let selectors = Selectors { kernel, observer: self.observer };
        let has_bans = has_bans(goal.sets);
        let destination = |name: &_| {
            let Some(&(offset, uses)) = interfaces.get(name) else { return Ok(None) };
            let stages = programs.stages(name, uses).ok_or_else(|| error!(Failed, "no program"))?;
            let stages = stages.clone().map_err(|cause| cause.prefixed(name))?;
            let (selector, counter_slot) = (rules.selector(&bank, offset), slots[name]);
            let selector = selectors.with_flags(selector, has_bans, counter_slot);
            Ok(Some(Destination { stages, selector, counter_slot }))
        };
        let target = Target { goal, wiring: &wiring, kernel, rules, destination: &destination };
        let old_policy = self.live.as_ref().map(|live| &*live.policy);
        let switched = self.attachments.switch(target, add_targets, old_policy);
        if switched.has_added_tc_program && !wiring.watched_egress.is_empty() {
            // Read conntrack again: connections may have begun after the table was filled but
            // before the egress program ran.
            let flows = Flows::open(&kernel.pins);
            let sources = sources.clone();
            let take_over = move || {
                flows.iter().for_each(Flows::take_over_connections);
                sources.iter().for_each(|sources| sources.learn_connected());
            };
            self.retirement.reclaimer.run(take_over);
        }
        let mut retired = Retired {
            leases: switched.released,
            is_rewired: is_rewired || switched.has_changed_devices,
            ..Retired::default()
        };
        if switched.result.is_err() {
            retired.leases.extend(callees.into_leases().chain([bank]));
            retired.programs = Some(programs);
            retired.bulk.push(Box::new(sets));
            self.restore_targets(selectors);
            self.retirement.add(retired);
            return switched.result;
        }

        sources.iter().for_each(|sources| sources.configure(&goal.policy.guard));
        retired.slots = self.placer.keep_only(ledger, &keys);
        let mut sets = sets.map(|table| (table, None));
        if let Some(old) = self.live.take() {
            retired.is_rewired |= old.programs.watches_egress() && !programs.watches_egress()
                || old.programs.queues.is_some() && programs.queues.is_none();
            retired.leases.extend(old.callees.into_leases().chain([old.bank]));
            retired.programs = Some(old.programs).filter(|old| !Arc::ptr_eq(old, &programs));
            match sets {
                Some(_) => retired.bulk.push(Box::new(old.sets)),
                None => sets = Some((old.sets, old.sets_grace)),
            }
        }
        let counts = |&cpu: &u32| (cpu, ledger.offered_to(cpu).unwrap_or_default());
        *self.live = sets.map(|(sets, sets_grace)| Live {
            queues_before: Arc::new(wiring.queue_sizes.keys().map(counts).collect()),
            policy: goal.policy.clone(),
            wiring,
            placement,
            callees,
            sets,
            sets_grace,
            programs,
            standby,
            bank,
            interfaces,
            class_rows,
            has_bans,
        });
        self.retirement.add(retired);
        Ok(())
    }

    /// After a failed swap, puts back the selectors and targets of the policy that stays in force.
    fn restore_targets(&self, selectors: Selectors<'_>) {
        let Some(live) = &self.live else { return };
        let ledger = &self.kernel.ledger;
        selectors.refresh(live, self.attachments);
        if let Err(cause) = live.wiring.add_to(ledger, &live.placement.device_slots) {
            tracing::warn!("cannot put a redirect target back: {cause}");
        }
        ledger.steering.set_pools(SteeredPool::all_of(&live.policy, &live.placement));
    }
}
