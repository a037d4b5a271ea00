//! The file's layer and the runtime layer, and the one policy that they make together.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xdpd_abi::ledger::STEERING_SLOTS;
use xdpd_abi::tables::{MAX_POOLS, MAX_RULES};
use xdpd_lists::MAX_ENTRIES;

use super::access::ApiConfig;
use super::action::Action;
use super::name::{DeviceName, Name};
use super::rule::Rule;
use super::set::{MAX_SETS, Set, Sets};
use super::targets::{Forward, Interface, Mode, Overlay, Pool, PoolBalance};
use super::time::Time;
use super::values::AddressMatch;
use crate::error::{Result, bail, error};

const MAX_INTERFACES: usize = 256;
const MAX_FORWARDS: usize = 256;
/// Single bans may go this far beyond the limit on entries, so that no list can keep them out.
const BAN_RESERVE: usize = 1 << 20;

/// Everything but sets: one layer's share, or both merged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub interfaces: BTreeMap<DeviceName, Interface>,
    pub pools: BTreeMap<Name, Pool>,
    pub forwards: BTreeMap<Name, Forward>,
    pub rules: Vec<Arc<Rule>>,
    /// Where a rule calls an interface by another of its device's names: from that, to its own.
    #[serde(skip)]
    pub aliases: BTreeMap<DeviceName, DeviceName>,
}

impl Policy {
    pub fn rule_position(&self, name: &str) -> Option<usize> {
        self.rules.iter().position(|rule| *rule.name == *name)
    }

    pub fn applies(&self, rule: &Rule, interface: &DeviceName) -> bool {
        rule.applies_to(interface)
            || rule.interfaces.iter().any(|name| self.aliases.get(name) == Some(interface))
    }

    pub fn rules_on(&self, interface: &DeviceName) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(Arc::as_ref).filter(move |rule| self.applies(rule, interface))
    }

    /// The interfaces that rules name.
    pub fn rule_interfaces(&self) -> BTreeSet<&DeviceName> {
        self.rules.iter().flat_map(|rule| rule.interfaces.iter()).collect()
    }

    /// Every action that a packet on this interface may get.
    pub fn actions_on(&self, name: &DeviceName) -> HashSet<&Action> {
        let own = self.interfaces.get(name).into_iter().flat_map(Interface::actions);
        own.map(|(_, action)| action).chain(self.rules_on(name).map(|rule| &rule.action)).collect()
    }

    pub fn adaptive_pools(&self) -> impl Iterator<Item = (&Name, &Pool)> {
        self.pools.iter().filter(|(_, pool)| pool.balance() == PoolBalance::Adaptive)
    }

    /// Refuses a mark that generic mode would lose on this interface.
    pub fn check_marks_in_generic_mode(&self, interface: &DeviceName) -> Result<()> {
        let Some(rule) = self.rules_on(interface).find(|rule| rule.needs_native_mode()) else {
            return Ok(());
        };
        let cause = error!(
            Refused,
            "a mark does not survive {} in generic mode, which {interface} is in; \
             use the action pass, or keep the rule to native interfaces",
            rule.action
        );
        Err(rule.blame("mark", cause))
    }

    /// The devices that an action may send a packet out of.
    pub fn egresses(&self, action: &Action) -> Vec<&DeviceName> {
        match action {
            Action::Forward(name) => self.forwards[name].devices().iter().collect(),
            Action::Route => self.interfaces.keys().collect(),
            _ => Vec::new(),
        }
    }

    /// The interfaces and the forward devices.
    pub fn devices(&self) -> BTreeSet<&DeviceName> {
        self.interfaces.keys().chain(self.forward_devices()).collect()
    }

    pub fn forward_devices(&self) -> BTreeSet<&DeviceName> {
        self.forwards.values().flat_map(Forward::devices).collect()
    }

    fn next_deadline(&self) -> Option<Time> {
        self.rules.iter().filter_map(|rule| rule.expires_at).min()
    }

    fn expire(&mut self, now: Time) {
        self.rules.retain(|rule| rule.expires_at.is_none_or(|time| time > now));
    }
}

#[derive(Clone, Debug, Default)]
pub struct FileLayer {
    pub path: PathBuf,
    /// Where its relative paths start.
    pub base_dir: PathBuf,
    pub text: Arc<str>,
    pub policy: Policy,
    pub api: Option<ApiConfig>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuntimeLayer {
    pub policy: Policy,
    /// Interfaces of the file that stay off until they are attached again.
    pub detached: BTreeSet<DeviceName>,
}

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct Layers {
    pub file: Arc<FileLayer>,
    pub runtime: Arc<RuntimeLayer>,
    pub sets: Sets,
}

impl Default for Layers {
    fn default() -> Self {
        let sets = [(Name::block(), Set::default())].into();
        Self { file: Arc::default(), runtime: Arc::default(), sets }
    }
}

/// One of the limits, and how much of it is used.
pub struct Capacity {
    pub resource: &'static str,
    pub used: usize,
    pub limit: usize,
}

impl Layers {
    /// Takes the file's share of `other`, and keeps the runtime share.
    pub fn replace_file(&mut self, other: &Self) {
        self.file = other.file.clone();
        for name in other.sets.keys() {
            self.sets.entry(name.clone()).or_default();
        }
        for (name, set) in &mut self.sets {
            let new = other.sets.get(name).cloned().unwrap_or_default();
            (set.config, set.file) = (new.config, new.file);
        }
        self.drop_unowned_sets();
    }

    pub fn drop_unowned_sets(&mut self) {
        self.sets.retain(|name, set| name.is_block() || set.config.is_some() || set.in_runtime);
    }

    /// Whether [`Layers::resolve`] would give the same for both, going by identity alone.
    pub fn resolves_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
            && Arc::ptr_eq(&self.runtime, &other.runtime)
            && other.sets.keys().all(|name| self.sets.contains_key(name))
    }

    /// Whether one table of sets would serve both.
    pub fn has_same_entries(&self, other: &Self) -> bool {
        let empty = Set::default();
        self.sets.keys().chain(other.sets.keys()).all(|name| {
            self.sets.get(name).unwrap_or(&empty).is_same(other.sets.get(name).unwrap_or(&empty))
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let owners = |layers: &Self| {
            layers.sets.iter().map(|(name, set)| (name.clone(), set.in_runtime)).collect_vec()
        };
        let same_file = |this: &FileLayer, other: &FileLayer| {
            (&this.text, &this.path, &this.policy) == (&other.text, &other.path, &other.policy)
        };
        (Arc::ptr_eq(&self.file, &other.file) || same_file(&self.file, &other.file))
            && (Arc::ptr_eq(&self.runtime, &other.runtime) || self.runtime == other.runtime)
            && owners(self) == owners(other)
            && self.has_same_entries(other)
    }

    /// Merges the layers, and checks every reference between their parts.
    pub fn resolve(&self) -> Result<Policy> {
        let (file, runtime) = (&self.file.policy, &self.runtime.policy);
        let mut policy = Policy {
            interfaces: merged(&runtime.interfaces, &file.interfaces),
            pools: merged(&runtime.pools, &file.pools),
            forwards: merged(&runtime.forwards, &file.forwards),
            rules: runtime.rules.iter().chain(&file.rules).cloned().collect(),
            aliases: BTreeMap::new(),
        };
        self.check_capacities(&policy)?;
        for (name, pool) in &policy.pools {
            let blame = |cause: crate::error::Error| cause.prefixed(format!("pool {name}"));
            pool.validate().map_err(|cause| blame(cause).at(&["pools", name]))?;
        }
        for (name, forward) in &policy.forwards {
            let blame = |cause: crate::error::Error| cause.prefixed(format!("forward {name}"));
            forward.validate().map_err(|cause| blame(cause).at(&["forwards", name]))?;
        }
        // A detached interface is checked too, so that it can always be attached again.
        for (name, interface) in &policy.interfaces {
            for (key, action) in interface.actions() {
                check_target(&policy, action).map_err(|cause| {
                    cause.prefixed(format!("interface {name}")).at(&["interfaces", name, key])
                })?;
            }
        }
        self.check_rules(&policy)?;
        for (name, _) in policy.interfaces.iter().filter(|(_, it)| it.mode() == Mode::Generic) {
            policy.check_marks_in_generic_mode(name)?;
        }
        policy.interfaces.retain(|name, _| !self.runtime.detached.contains(name));
        Ok(policy)
    }

    fn check_rules(&self, policy: &Policy) -> Result<()> {
        if let Some(name) = policy.rules.iter().map(|rule| &rule.name).duplicates().next() {
            let advice = match self.runtime.policy.rule_position(name) {
                Some(_) => format!("rename the file's, or run `xdpctl rule del {name}`"),
                None => "rename one".to_owned(),
            };
            let cause = error!(Exists, "two rules are named {name}; {advice}");
            return Err(cause.at(&["rules", name, "name"]));
        }
        for rule in &policy.rules {
            check_target(policy, &rule.action).map_err(|cause| rule.blame("action", cause))?;
            for (key, addresses) in [("src", &rule.src), ("dst", &rule.dst)] {
                for name in addresses.iter().filter_map(AddressMatch::set) {
                    check_known("set", name, &self.sets).map_err(|why| rule.blame(key, why))?;
                }
            }
        }
        Ok(())
    }

    pub fn capacities(&self, policy: &Policy) -> [Capacity; 9] {
        let entries: usize = self.sets.values().map(Set::len).sum();
        let bans = self.sets.get(&Name::block()).map_or(0, |block| block.runtime.singles_len());
        let in_reserve = entries.saturating_sub(MAX_ENTRIES).min(bans).min(BAN_RESERVE);
        [
            ("rules", policy.rules.len(), MAX_RULES),
            ("sets", self.sets.len(), MAX_SETS),
            ("entries", entries - in_reserve, MAX_ENTRIES),
            ("ban_reserve", in_reserve, BAN_RESERVE),
            ("interfaces", policy.interfaces.len(), MAX_INTERFACES),
            ("pools", policy.pools.len(), MAX_POOLS),
            ("adaptive_pools", policy.adaptive_pools().count(), STEERING_SLOTS as usize / 2),
            ("forwards", policy.forwards.len(), MAX_FORWARDS),
            ("forward_devices", policy.forward_devices().len(), MAX_INTERFACES),
        ]
        .map(|(resource, used, limit)| Capacity { resource, used, limit })
    }

    pub fn check_capacities(&self, policy: &Policy) -> Result<()> {
        for Capacity { resource, used, limit } in self.capacities(policy) {
            if used > limit {
                let resource = resource.replace('_', " ");
                bail!(
                    Exhausted,
                    "that makes {used} {resource}, and the limit is {limit}; remove some"
                );
            }
        }
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let entries = self.sets.values().flat_map(Set::layers).map(|(_, it)| it.next_deadline());
        let rules = [self.file.policy.next_deadline(), self.runtime.policy.next_deadline()];
        entries.chain(rules).flatten().min()
    }

    pub fn expire(&mut self, now: Time) {
        for set in self.sets.values_mut() {
            set.file.expire(now);
            set.runtime.expire(now);
        }
        let is_due = |policy: &Policy| policy.next_deadline().is_some_and(|time| time <= now);
        if is_due(&self.file.policy) {
            Arc::make_mut(&mut self.file).policy.expire(now);
        }
        if is_due(&self.runtime.policy) {
            Arc::make_mut(&mut self.runtime).policy.expire(now);
        }
    }
}

fn merged<K: Ord + Clone, T: Overlay>(
    top: &BTreeMap<K, T>,
    base: &BTreeMap<K, T>,
) -> BTreeMap<K, T> {
    let mut all = base.clone();
    for (name, overrides) in top {
        let settings = all.entry(name.clone()).or_default();
        *settings = overrides.over(settings);
    }
    all
}

fn check_target(policy: &Policy, action: &Action) -> Result<()> {
    match action {
        Action::Cpu(name) => check_known("pool", name, &policy.pools),
        Action::Forward(name) => check_known("forward", name, &policy.forwards),
        _ => Ok(()),
    }
}

pub fn check_known<T>(what: &str, name: &Name, known: &BTreeMap<Name, T>) -> Result<()> {
    if known.contains_key(name) {
        return Ok(());
    }
    let others = match known.len() {
        0 => String::new(),
        _ => format!(", or use one of: {}", known.keys().take(10).join(", ")),
    };
    bail!(NotFound, "there is no {what} {name}; create it{others}")
}
