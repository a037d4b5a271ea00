//! Replaces the programs: build, load, add targets, switch each link, then retire what is unused.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;

use tracing::warn;

use super::ledger::{SlotKey, sum};
use super::steering::SteeredPool;
use super::switch::{Progress, Switch};
use super::tables::Tables;
use super::wiring::Wiring;
use super::{Dataplane, Goal, Live, SetMap, marks, pins, slots};
use crate::compile::{Inputs, Placement};
use crate::error::{Context, Result, error};
use crate::host::{Device, Host};
use crate::policy::{DeviceName, Name, Policy};

impl Dataplane {
    /// `new_sets` is `None` to keep the table that is live.
    pub(super) fn swap_tables(
        &mut self,
        goal: &Goal<'_>,
        new_sets: Option<SetMap>,
        blocks: bool,
    ) -> Result<()> {
        let wiring = Wiring::of(goal.policy, goal.host);
        let placement = self.place(goal.policy, &wiring)?;
        let (taps, observed) = (self.taps.upgrade(), self.observed(goal.policy, &placement));
        let sets = new_sets.as_ref().or(self.live.as_ref().map(|live| &live.sets));
        let sets = sets.ok_or_else(|| error!(Failed, "there is no table of sets"))?;
        let (policy, classes, secret) = (goal.policy, &sets.classes, self.secret);
        let tables = Tables::build(
            &Inputs { policy, placement: &placement, classes, secret, blocks },
            &wiring,
        )?;
        let has_limits = policy.rules.iter().any(|rule| !rule.limits.is_empty());
        let buckets = has_limits.then(|| self.ledger.buckets()).transpose()?;
        let mut maps = tables.maps(sets);
        maps.extend(buckets.iter().map(|map| ("BUCKETS", map.as_fd())));
        maps.extend(taps.iter().flat_map(|taps| taps.maps()));

        let settings = |name: &DeviceName, device: &Device, generic| {
            let mut settings = tables.settings(sets, name, device, generic);
            settings.interface.observed = observed.contains(&settings.interface.slot).into();
            settings
        };
        let (ledger, pins, links) = (&*self.ledger, &self.pins, &mut self.links);
        let add_targets = || {
            wiring
                .add_to(ledger, &placement.device_slots)
                .context("cannot add a redirect target")?;
            ledger.steering.set_pools(steered_pools(policy, &placement));
            Ok(())
        };
        let progress = Progress::default();
        let mut switch =
            Switch { goal, wiring: &wiring, ledger, pins, links, settings: &settings, progress };
        let switched = self.loader.with_maps(&maps, &[], |loader| switch.run(loader, add_targets));
        if switched.is_err() {
            switch.undo(self.live.as_ref().map(|live| &*live.policy));
        } else {
            (self.unattached, self.problems) =
                (switch.progress.unattached, switch.progress.problems);
            let counts =
                |&cpu: &u32| (cpu, sum(ledger.offers.get_all(cpu).unwrap_or_default()).counts);
            let queues_before = Arc::new(wiring.queue_sizes.keys().map(counts).collect());
            if let Some(sets) = new_sets.or(self.live.take().map(|live| live.sets)) {
                let (policy, placement) = (policy.clone(), Arc::new(placement));
                self.live = Some(Live {
                    policy,
                    wiring,
                    placement,
                    sets,
                    tables,
                    blocks,
                    observed,
                    queues_before,
                });
            }
        }
        if let Err(cause) = self.retire(goal.host) {
            warn!("cannot remove what the datapath no longer uses: {cause}");
        }
        switched
    }

    fn place(&mut self, policy: &Policy, wiring: &Wiring) -> Result<Placement> {
        let (ledger, keys) = (&self.ledger, SlotKeys::of(policy));
        let device_slots = (self.device_slots)
            .claim(&ledger.device_slots, &keys.devices, |slot| ledger.retire_device(slot))
            .context("cannot set up the interfaces' counters")?;
        let rule_slots = (self.rule_slots)
            .claim(&ledger.rule_slots, &keys.rules, |slot| ledger.rule_traffic.set(slot, &[]))
            .context("cannot set up the rules' counters")?;
        self.device_names
            .extend(keys.devices.iter().copied().zip(policy.devices().into_iter().cloned()));
        self.device_names.retain(|key, _| self.device_slots.taken.contains_key(key));
        let clear = |slot| {
            ledger.steering.clear(slot);
            Ok(())
        };
        let steering_slots = (self.steering_slots)
            .claim(&ledger.steering_slots, &keys.pools, clear)
            .context("cannot set up the adaptive pools")?;
        Ok(Placement {
            pools: wiring.pools.clone(),
            forwards: wiring.forwards.clone(),
            device_slots: policy.devices().into_iter().cloned().zip(device_slots).collect(),
            steering_slots: policy
                .adaptive_pools()
                .map(|(name, _)| name.clone())
                .zip(steering_slots)
                .collect(),
            rule_slots,
        })
    }

    /// Leaves in the kernel only what the live policy needs.
    fn retire(&mut self, host: &Host) -> Result<()> {
        let Some(live) = &self.live else { return Ok(()) };
        let (ledger, slots) = (&self.ledger, &live.placement.device_slots);
        // After a failed swap, these put back what the swap had changed.
        live.wiring.add_to(ledger, slots).context("a map update failed")?;
        ledger.steering.set_pools(steered_pools(&live.policy, &live.placement));
        self.grace.wait()?;

        let programs: BTreeSet<u32> = self.links.values().map(|link| link.program_id).collect();
        let keys = SlotKeys::of(&live.policy);
        self.device_slots.mark_in_use(&keys.devices);
        self.rule_slots.mark_in_use(&keys.rules);
        self.steering_slots.mark_in_use(&keys.pools);
        let mut tidy = || {
            live.wiring.remove_others(ledger, slots, |name| self.links.contains_key(name))?;
            let mut gone = ledger.owners.keys()?.into_iter().filter(|id| !programs.contains(id));
            gone.try_for_each(|id| ledger.owners.remove(id))?;
            self.steering_slots.release_idle(&ledger.steering_slots)?;
            self.rule_slots.release_idle(&ledger.rule_slots)
        };
        tidy().context("a map update failed")?;
        marks::remove_others(&self.pins.marks(), &live.wiring.marking, host)?;
        let mut unused = pins::list(&self.pins.sockets())?;
        unused.retain(|pin| {
            pins::device_of(pin).is_none_or(|name| !live.policy.interfaces.contains_key(&name))
        });
        unused.iter().chain(&self.pins.other_ledgers()?).try_for_each(|path| pins::remove(path))
    }
}

struct SlotKeys {
    devices: Vec<SlotKey>,
    rules: Vec<SlotKey>,
    pools: Vec<SlotKey>,
}

impl SlotKeys {
    fn of(policy: &Policy) -> Self {
        Self {
            devices: policy.devices().iter().map(|name| slots::device_key(name)).collect(),
            rules: policy.rules.iter().map(|rule| slots::name_key(&rule.name)).collect(),
            pools: policy.adaptive_pools().map(|(name, _)| slots::name_key(name)).collect(),
        }
    }
}

fn steered_pools(policy: &Policy, placement: &Placement) -> BTreeMap<Name, SteeredPool> {
    let pools = policy.adaptive_pools().map(|(name, pool)| {
        let (slot, cpus) = (placement.steering_slots[name], placement.pools[name].clone());
        (name.clone(), SteeredPool { slot, cpus, wake_rate: pool.wake_rate() })
    });
    pools.collect()
}
