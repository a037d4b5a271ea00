//! Frees what changes have taken out of use, once no packet can be using it.

use std::collections::BTreeSet;
use std::sync::Arc;

use xdpd_policy::error::{Context, Result};

use super::binding::Binding;
use super::live::{Dataplane, Retired, Wait};
use super::pins;
use super::slots::SlotKeys;
use xdpd_host::Host;

impl Dataplane {
    pub(super) fn retire(&mut self, retired: Retired) {
        self.is_untidy |= retired.is_rewired;
        self.retired.push_back((self.reclaimer.take_ticket(), retired));
    }

    /// A binding that is never used has still taken slots, and may have made pins.
    pub(super) fn retire_unused(&mut self, binding: Option<Arc<Binding>>, bulk: Box<dyn Send>) {
        let is_rewired = binding.is_some();
        self.retire(Retired { binding, is_rewired, bulk: vec![bulk], ..Retired::default() });
    }

    /// Drops a large value on another thread, a moment later, when this is likely its last copy.
    pub fn discard(&mut self, value: impl Send + 'static) {
        self.retire_unused(None, Box::new(value));
    }

    /// For other slow work that nobody waits for.
    pub fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        self.reclaimer.run(work);
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Frees what has waited long enough. False if there was nothing.
    pub fn reap(&mut self) -> bool {
        let mut has_reaped = false;
        while let Some((_, retired)) =
            self.retired.pop_front_if(|it| self.reclaimer.has_passed(it.0))
        {
            let Retired { rule_slots, steering_slots, spill_slots, binding, mut bulk, .. } =
                retired;
            self.rule_slots.give_back(rule_slots);
            self.steering_slots.give_back(steering_slots);
            self.spill_slots.give_back(spill_slots);
            // Its slots are let go here, so that the sweep below finds them.
            bulk.extend(binding.map(|it| Box::new(it.tables.clone()) as _));
            if !bulk.is_empty() {
                self.reclaimer.run(|| drop(bulk));
            }
            has_reaped = true;
        }
        if let Some(sweep) = has_reaped.then(|| self.kernel.dispatch.sweep()).flatten() {
            self.reclaimer.run(sweep);
        }
        has_reaped
    }

    /// Leaves in the shared maps and the pins only what the policy in force needs. False while it
    /// has to wait for that. No change may be in preparation.
    pub fn tidy_up(&mut self, host: &Host) -> bool {
        self.reap();
        if self.retired.iter().any(|(_, retired)| retired.is_rewired) {
            self.wait = Some(Wait::Grace);
            return false;
        }
        if std::mem::take(&mut self.is_untidy)
            && let Err(cause) = self.remove_unused(host)
        {
            tracing::warn!("cannot remove what the datapath no longer uses: {cause}");
        }
        true
    }

    fn remove_unused(&mut self, host: &Host) -> Result<()> {
        let (ledger, Some(live)) = (&self.kernel.ledger, &self.live) else { return Ok(()) };
        self.device_slots.mark_in_use(&SlotKeys::of(&live.policy).devices);
        let filters = self.links.values().filter(|link| !link.is_pass_through());
        let programs: BTreeSet<u32> = filters.map(|link| link.entry.id).collect();
        let tidy = || {
            let slots = &live.placement.device_slots;
            live.wiring.remove_others(ledger, slots, |name| self.links.contains_key(name))?;
            let mut gone = ledger.owners.keys()?.into_iter().filter(|id| !programs.contains(id));
            gone.try_for_each(|id| ledger.owners.remove(id))
        };
        tidy().context("a map update failed")?;
        self.marks.remove_others(&live.wiring.marking, host)?;
        self.egress.remove_others(&live.wiring.watched_egress, host)?;
        if !live.binding.watches_egress() {
            pins::remove(&self.pins.flows())?;
        }
        if live.binding.queues.is_none() {
            pins::remove(&ledger.queues_dir())?;
        }
        let mut unused = pins::list(&self.pins.sockets())?;
        unused.retain(|pin| {
            pins::device_of(pin).is_none_or(|name| !live.policy.interfaces.contains_key(&name))
        });
        unused.iter().chain(&self.pins.other_layouts()?).try_for_each(|path| pins::remove(path))
    }
}
