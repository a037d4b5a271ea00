//! Puts a prepared policy in force: fill a bank, add the targets, and switch each link.

use std::mem::take;
use std::sync::Arc;

use xdpd_abi::tables::Selector;
use xdpd_compile::{CompiledRules, copy_in};
use xdpd_policy::error::{Context, Result, error};

use super::flows::Flows;
use super::live::{Compiled, Dataplane, Goal, Live, Retired, has_bans};
use super::prepare::Plan;
use super::routes;
use super::steering::SteeredPool;
use super::switch::{Destination, Progress, Switch};

impl Dataplane {
    /// Each packet sees the old policy whole or the new one. After a failure the old one is in force.
    pub fn swap(&mut self, goal: &Goal<'_>, plan: Plan) -> Result<()> {
        let Plan { wiring, keys, compiled, callees, sets, binding, bank } = plan;
        let Compiled {
            placement, rules: CompiledRules { words, interfaces, mut class_rows }, ..
        } = compiled;
        let (ledger, rules, has_bans) =
            (self.kernel.ledger.clone(), &binding.tables.rules, has_bans(goal.sets));
        let table = sets.as_ref().or(self.live.as_ref().map(|live| &live.sets));
        copy_in(rules.bank(&bank), &words);
        table
            .and_then(|table| class_rows.cover(rules.bank(&bank), &table.classes).ok())
            .ok_or_else(|| error!(Failed, "the rules do not fit the table of sets"))?;

        let (slots, pools) =
            (&placement.device_slots, SteeredPool::all_of(goal.policy, &placement));
        let is_rewired = self.live.as_ref().is_none_or(|live| {
            // An interface that was refused has lost its entry for the tracepoints.
            self.unattached.keys().any(|name| wiring.ingress.contains_key(name))
                || (&live.wiring, &live.placement.device_slots) != (&wiring, slots)
                || !live.interfaces.keys().eq(interfaces.keys())
                || *ledger.steering.pools() != pools
                || wiring.lost_a_device(&ledger, slots)
        });
        let add_targets = || {
            if is_rewired {
                wiring.add_to(&ledger, slots).context("cannot add a redirect target")?;
                routes::set(&ledger, &wiring, goal.host).context("cannot add a route's device")?;
                ledger.steering.set_pools(pools);
            }
            Ok(())
        };
        let destination = |name: &_| {
            let Some(&(offset, uses)) = interfaces.get(name) else { return Ok(None) };
            let stages = binding.stages(name, uses).ok_or_else(|| error!(Failed, "no program"))?;
            let stages = stages.clone().map_err(|cause| cause.prefixed(name))?;
            let flags = Self::flags(&self.kernel, &self.observer, has_bans, slots[name]);
            let selector = Selector(rules.selector(&bank, offset).0 | flags);
            Ok(Some(Destination { stages, selector, counter_slot: slots[name] }))
        };
        let mut switch = Switch {
            goal,
            wiring: &wiring,
            kernel: &self.kernel,
            pins: &self.pins,
            links: &mut self.links,
            marks: &mut self.marks,
            egress: &mut self.egress,
            rules,
            destination: &destination,
            progress: Progress::default(),
        };
        let switched = switch.run(add_targets);
        if switched.is_err() {
            switch.undo(self.live.as_ref().map(|live| &*live.policy));
        }
        let Progress { unattached, problems, touched, released, is_hooked, .. } = switch.progress;
        if is_hooked && !wiring.watched_egress.is_empty() {
            // Some may have begun between the making of the table and the egress program's start.
            let flows = Flows::open(&self.kernel.flows);
            self.in_background(move || flows.iter().for_each(Flows::take_over_connections));
        }
        let is_relinked = is_hooked || !touched.is_empty() || !released.is_empty();
        let mut retired = Retired {
            leases: released,
            is_rewired: is_rewired || is_relinked,
            ..Retired::default()
        };
        self.touched.extend(touched);
        if switched.is_err() {
            retired.leases.extend(callees.into_leases().chain([bank]));
            retired.binding = Some(binding);
            retired.bulk.push(Box::new(sets));
            self.restore_targets();
            self.retire(retired);
            return switched;
        }

        (self.unattached, self.problems) = (unattached, problems);
        retired.leases.append(&mut take(&mut self.inherited));
        retired.rule_slots = self.rule_slots.keep_only(&ledger.rule_slots, &keys.rules);
        retired.steering_slots = self.steering_slots.keep_only(&ledger.steering_slots, &keys.pools);
        retired.spill_slots = self.spill_slots.keep_only(&ledger.spill_slots, &keys.spills);
        self.device_slots.mark_in_use_too(&keys.devices);
        let mut sets = sets.map(|table| (table, None));
        if let Some(old) = self.live.take() {
            retired.is_rewired |= old.binding.watches_egress() && !binding.watches_egress()
                || old.binding.queues.is_some() && binding.queues.is_none();
            retired.leases.extend(old.callees.into_leases().chain([old.bank]));
            retired.binding = Some(old.binding).filter(|old| !Arc::ptr_eq(old, &binding));
            match sets {
                Some(_) => retired.bulk.push(Box::new(old.sets)),
                None => sets = Some((old.sets, old.sets_cooling)),
            }
        }
        let counts = |&cpu: &u32| (cpu, ledger.offered_to(cpu).unwrap_or_default());
        self.live = sets.map(|(sets, sets_cooling)| Live {
            queues_before: Arc::new(wiring.queue_sizes.keys().map(counts).collect()),
            policy: goal.policy.clone(),
            wiring,
            placement,
            callees,
            sets,
            sets_cooling,
            binding,
            bank,
            interfaces,
            class_rows,
            has_bans,
        });
        self.retire(retired);
        Ok(())
    }

    /// Puts back what a failed swap has changed for the policy in force.
    fn restore_targets(&self) {
        self.refresh_selectors();
        let (ledger, Some(live)) = (&self.kernel.ledger, &self.live) else { return };
        if let Err(cause) = live.wiring.add_to(ledger, &live.placement.device_slots) {
            tracing::warn!("cannot put a redirect target back: {cause}");
        }
        ledger.steering.set_pools(SteeredPool::all_of(&live.policy, &live.placement));
    }
}
