//! The maps that belong to one set of loaded programs: the compiled policy, and the counters.

use std::sync::Arc;

use xdpd_abi::ledger::{Outcomes, Traffic};
use xdpd_abi::maps::{BROADCASTS, OUTCOMES, RULE_LIMITED, RULE_TRAFFIC, SETS};
use xdpd_abi::settings::{Settings, Uses};
use xdpd_abi::tables::ActionKind;
use xdpd_compile::{CompiledRules, Placement, copy_in};
use xdpd_policy::error::{Context, Result, error};

use super::kernel::Kernel;
use super::offsets;
use crate::maps::bindings::Bindings;
use crate::resources::banks::RuleMap;
use crate::resources::broadcasts::Broadcasts;
use crate::resources::lease::Lease;
use crate::resources::ledger::Ledger;
use crate::resources::sets::SetsHandle;
use crate::sys::bpf::Map;

pub struct Tables {
    pub rules: RuleMap,
    pub sets: SetsHandle,
    pub broadcasts: Broadcasts,
}

impl Tables {
    /// Creates maps that are large enough for `rules`, but does not copy the rules in.
    pub fn create(
        kernel: &Kernel,
        rules: &CompiledRules,
        sets: SetsHandle,
        broadcasts: &[Vec<u32>],
    ) -> Result<Self> {
        let broadcasts = Broadcasts::create(broadcasts).context("cannot set up a broadcast")?;
        Ok(Self { rules: RuleMap::for_rules(rules, kernel.secret)?, sets, broadcasts })
    }

    /// Creates and fills the maps for a test run or a capture. Also returns the rules' bank.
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

    pub fn bindings(&self) -> Bindings {
        let mut bindings = Bindings::default();
        bindings.bind(SETS, &*self.sets.map);
        if let Some(outer) = &self.broadcasts.outer {
            bindings.bind(BROADCASTS, outer);
        }
        bindings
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

/// The counter maps that one set of loaded programs writes to.
pub struct CounterMaps {
    outcomes: Arc<Map<Outcomes>>,
    rule_traffic: Arc<Map<Traffic>>,
    rule_limited: Option<Arc<Map<u64>>>,
}

impl CounterMaps {
    /// How many counter slots a placement needs for its devices, and how many for its rules.
    fn needs(placement: &Placement) -> [u32; 2] {
        [placement.device_slots.values().max(), placement.rule_slots.iter().max()]
            .map(|last| last.map_or(0, |last| last + 1))
    }

    pub fn with_room_for(placement: &Placement, has_limits: bool, ledger: &Ledger) -> Result<Self> {
        let [devices, rules] = Self::needs(placement);
        let rule_limited = has_limits.then(|| ledger.rule_limited_or_new()?.with_room_for(rules));
        Ok(Self {
            outcomes: ledger.outcomes.with_room_for(devices)?,
            rule_traffic: ledger.rule_traffic.with_room_for(rules)?,
            rule_limited: rule_limited.transpose()?,
        })
    }

    pub fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(OUTCOMES, &*self.outcomes);
        bindings.bind(RULE_TRAFFIC, &*self.rule_traffic);
        if let Some(limited) = &self.rule_limited {
            bindings.bind(RULE_LIMITED, &**limited);
        }
    }

    pub fn have_room_for(&self, placement: &Placement) -> bool {
        let [devices, rules] = Self::needs(placement);
        devices <= self.outcomes.shape.entries
            && rules <= self.rule_traffic.shape.entries
            && self.rule_limited.as_ref().is_none_or(|map| rules <= map.shape.entries)
    }
}
