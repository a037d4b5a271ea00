//! Interfaces, pools, forwards and rules, and what they ask of each interface.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xdpd_abi::fields::Field;

use crate::action::Action;
use crate::error::{Result, error};
use crate::name::{DeviceName, Name};
use crate::rule::Rule;
use crate::targets::{Forward, Interface, Pool, PoolBalance};
use crate::time::Time;

/// Everything but sets: one layer's share, or both merged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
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
        rule.interfaces.is_empty() || self.interfaces_of(rule).any(|name| name == interface)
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

    /// For every interface at once, at the cost of one pass over the rules.
    pub fn usage(&self) -> BTreeMap<&DeviceName, Usage<'_>> {
        let (mut everywhere, mut named) = (Usage::default(), Vec::new());
        for rule in &self.rules {
            if rule.interfaces.is_empty() { everywhere.add(rule) } else { named.push(rule) }
        }
        let own = self.interfaces.iter().map(|(name, interface)| {
            let mut usage = everywhere.clone();
            usage.actions.extend(interface.actions().map(|(_, action)| action));
            (name, usage)
        });
        let mut all: BTreeMap<_, _> = own.collect();
        for rule in named {
            for name in self.interfaces_of(rule) {
                all.get_mut(name).into_iter().for_each(|usage| usage.add(rule));
            }
        }
        all
    }

    /// The interfaces that a rule names, as the policy calls them.
    pub fn interfaces_of<'a>(&'a self, rule: &'a Rule) -> impl Iterator<Item = &'a DeviceName> {
        rule.interfaces.iter().map(|name| self.aliases.get(name).unwrap_or(name))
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
            Action::Pass
            | Action::Drop
            | Action::Tx
            | Action::Cpu(_)
            | Action::Xsk
            | Action::Program(_) => Vec::new(),
        }
    }

    /// The interfaces and the forward devices.
    pub fn devices(&self) -> BTreeSet<&DeviceName> {
        self.interfaces.keys().chain(self.forward_devices()).collect()
    }

    pub fn forward_devices(&self) -> BTreeSet<&DeviceName> {
        self.forwards.values().flat_map(Forward::devices).collect()
    }

    /// The other XDP programs that its actions name.
    pub fn programs(&self) -> BTreeSet<&Name> {
        let of_interfaces = self.interfaces.values().flat_map(|it| it.actions().map(|it| it.1));
        let actions = of_interfaces.chain(self.rules.iter().map(|rule| &rule.action));
        actions
            .filter_map(|it| if let Action::Program(name) = it { Some(name) } else { None })
            .collect()
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        self.rules.iter().filter_map(|rule| rule.expires_at).min()
    }

    pub(crate) fn expire(&mut self, now: Time) {
        self.rules.retain(|rule| rule.expires_at.is_none_or(|time| time > now));
    }
}

/// What may happen to the packets of one interface.
#[derive(Clone, Debug, Default)]
pub struct Usage<'a> {
    pub actions: BTreeSet<&'a Action>,
    pub has_rules: bool,
    pub marks: bool,
    pub matches_vlan: bool,
    /// The longest list of limits on a rule.
    pub limits: usize,
    pub source_limits: bool,
}

impl<'a> Usage<'a> {
    fn add(&mut self, rule: &'a Rule) {
        self.actions.insert(&rule.action);
        self.has_rules = true;
        self.marks |= rule.mark.is_some();
        self.matches_vlan |= rule.has(Field::Vlan);
        self.limits = self.limits.max(rule.limits.len());
        self.source_limits |= rule.limits.iter().any(|limit| limit.source_prefixes().is_some());
    }
}
