//! Gives the devices, rules and pools of a policy their slots in the ledger.

use std::collections::BTreeMap;

use xdpd_abi::ledger::{RETIRED_SLOT, SlotKey};
use xdpd_compile::Placement;
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Policy};

use crate::attach::Wiring;
use crate::resources::ledger::Ledger;
use crate::resources::slots::{self, SlotKeys, Slots};

pub struct Placer {
    devices: Slots,
    /// The full name of each device seen so far. A key holds only the start of a long name.
    device_names: BTreeMap<SlotKey, DeviceName>,
    rules: Slots,
    steering: Slots,
    spills: Slots,
}

/// Slots that have lost their owner. Packets in flight may still update their counters.
#[derive(Default)]
pub struct ReleasedSlots {
    rules: Vec<u32>,
    steering: Vec<u32>,
    spills: Vec<u32>,
}

impl Placer {
    /// Reads the slots' owners from the ledger.
    pub fn read(ledger: &Ledger) -> Result<Self> {
        let doing = "cannot read the counters' owners";
        Ok(Self {
            devices: Slots::read(&ledger.device_slots, RETIRED_SLOT + 1).context(doing)?,
            device_names: BTreeMap::new(),
            rules: Slots::read(&ledger.rule_slots, 0).context(doing)?,
            steering: Slots::read(&ledger.steering_slots, 0).context(doing)?,
            spills: Slots::read(&ledger.spill_slots, 0).context(doing)?,
        })
    }

    pub fn place(
        &mut self,
        ledger: &Ledger,
        policy: &Policy,
        wiring: &Wiring,
        keys: &SlotKeys,
    ) -> Result<Placement> {
        let device_slots = (self.devices)
            .claim(&ledger.device_slots, &keys.devices, |slot| ledger.retire_device(slot))
            .context("cannot set up the interfaces' counters")?;
        let rule_slots = (self.rules)
            .claim(&ledger.rule_slots, &keys.rules, |slot| ledger.clear_rule(slot))
            .context("cannot set up the rules' counters")?;
        let devices = policy.devices();
        self.device_names
            .extend(keys.devices.iter().copied().zip(devices.iter().copied().cloned()));
        self.device_names.retain(|key, _| self.devices.taken.contains_key(key));
        let clear = |slot| {
            ledger.steering.clear(slot);
            Ok(())
        };
        let steering_slots = (self.steering)
            .claim(&ledger.steering_slots, &keys.pools, clear)
            .context("cannot set up the adaptive pools")?;
        let spill_slots = (self.spills)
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

    /// Called after a swap. Releases the slots of the rules and pools that the new policy lacks.
    pub fn keep_only(&mut self, ledger: &Ledger, keys: &SlotKeys) -> ReleasedSlots {
        self.devices.mark_in_use_too(&keys.devices);
        ReleasedSlots {
            rules: self.rules.keep_only(&ledger.rule_slots, &keys.rules),
            steering: self.steering.keep_only(&ledger.steering_slots, &keys.pools),
            spills: self.spills.keep_only(&ledger.spill_slots, &keys.spills),
        }
    }

    /// Makes these slots available again. Call it only after a grace period.
    pub fn give_back(&mut self, slots: ReleasedSlots) {
        self.rules.give_back(slots.rules);
        self.steering.give_back(slots.steering);
        self.spills.give_back(slots.spills);
    }

    /// Makes the slots of devices outside the policy reusable. Each keeps its counts until reuse.
    pub fn release_other_devices(&mut self, policy: &Policy) {
        self.devices.mark_in_use(&SlotKeys::of(policy).devices);
    }

    /// Every device that has counters, with its slot.
    pub fn devices(&self) -> BTreeMap<String, u32> {
        let name_of = |key| {
            self.device_names.get(key).map_or_else(|| slots::device_name(key), ToString::to_string)
        };
        self.devices.taken.iter().map(|(key, &slot)| (name_of(key), slot)).collect()
    }
}
