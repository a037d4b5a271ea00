//! Interfaces, pools, forwards, rules, and the settings of the guard and of sFlow.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use itertools::{Either, Itertools};
use serde::{Deserialize, Serialize};
use xdpd_abi::tables::MAX_CONTINUE_RULES;

use crate::error::{Result, bail};
use crate::{
    Action, DeviceName, Forward, Guard, Holder, Interface, Name, Pool, PoolBalance, Rule, Sflow,
    Time,
};

/// A policy without its sets: either what one layer contributes, or all layers merged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub interfaces: BTreeMap<DeviceName, Interface>,
    pub pools: BTreeMap<Name, Pool>,
    pub forwards: BTreeMap<Name, Forward>,
    pub rules: Vec<Arc<Rule>>,
    #[serde(skip_serializing_if = "Guard::is_unset")]
    pub guard: Guard,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sflow: Option<Sflow>,
    /// Maps a device's alternative name, as a rule uses it, to the interface's name in the policy.
    #[serde(skip)]
    pub aliases: BTreeMap<DeviceName, DeviceName>,
    /// Whether a rule has `syncookies`, and the kernel routes or bridges packets for other hosts.
    #[serde(skip)]
    pub may_forward_syns: bool,
    /// Why some of the fleet's rules are not among `rules`.
    #[serde(skip)]
    pub left_out: Vec<String>,
}

impl Policy {
    pub fn rule_position(&self, name: &str) -> Option<usize> {
        self.rules.iter().position(|rule| *rule.name == *name)
    }

    /// The number of the guard's rules, which are at the start of `rules`.
    pub fn guard_rules(&self) -> usize {
        self.rules.iter().take_while(|rule| rule.holder == *Holder::guard()).count()
    }

    /// The position of the config file's first rule. Guard, runtime and fleet rules come before it.
    pub fn first_of_file(&self) -> usize {
        self.rules.partition_point(|rule| rule.holder != *Holder::file())
    }

    pub fn applies(&self, rule: &Rule, interface: &DeviceName) -> bool {
        let means_it = |name: &str| self.aliases.get(name).map_or(name, |own| own) == &**interface;
        let mut plain = self.names_in(rule).filter(|named| !named.0).peekable();
        (plain.peek().is_none() || plain.any(|(_, name)| means_it(name)))
            && !self.names_in(rule).any(|(is_negated, name)| is_negated && means_it(name))
    }

    /// Returns the names in a rule's `interfaces`, each with whether it is negated. A leading `!`
    /// is no negation if an interface really has that name.
    pub fn names_in<'a>(&self, rule: &'a Rule) -> impl Iterator<Item = (bool, &'a str)> {
        rule.interfaces.iter().map(|written| match written.strip_prefix('!') {
            Some(name) if !self.interfaces.contains_key(written) => (true, name),
            _ => (false, &**written),
        })
    }

    pub fn rules_on(&self, interface: &DeviceName) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(Arc::as_ref).filter(move |rule| self.applies(rule, interface))
    }

    /// Returns the interface for a request that names none. Fails unless there is exactly one.
    pub fn only_interface(&self) -> Result<&DeviceName> {
        if let Ok(only) = self.interfaces.keys().exactly_one() {
            return Ok(only);
        }
        if self.interfaces.is_empty() {
            bail!(NotFound, "the policy has no interface; attach one");
        }
        let all = self.interfaces.keys().take(10).join(", ");
        bail!(Invalid, "the policy has several interfaces; give --interface, with one of: {all}")
    }

    /// The interface names that appear in the rules, with or without `!`.
    pub fn rule_interfaces(&self) -> BTreeSet<&str> {
        self.rules.iter().flat_map(|rule| self.names_in(rule)).map(|named| named.1).collect()
    }

    /// Every action that a packet on this interface may get.
    pub fn actions_on(&self, name: &DeviceName) -> HashSet<&Action> {
        let own = self.interfaces.get(name).into_iter().flat_map(Interface::actions);
        own.map(|(_, action)| action).chain(self.rules_on(name).map(|rule| &rule.action)).collect()
    }

    /// Returns the interfaces that a rule's `interfaces` selects, by their names in the policy.
    pub fn interfaces_of<'a>(&'a self, rule: &'a Rule) -> impl Iterator<Item = &'a DeviceName> {
        match self.names_in(rule).any(|(is_negated, _)| is_negated) {
            true => Either::Left(self.interfaces.keys().filter(|name| self.applies(rule, name))),
            false => Either::Right(
                rule.interfaces.iter().map(|name| self.aliases.get(name).unwrap_or(name)),
            ),
        }
    }

    /// Whether the policy has this interface, and lets the guard look for floods there.
    pub fn is_guarded(&self, interface: &DeviceName) -> bool {
        self.interfaces.get(interface).is_some_and(Interface::is_guarded)
    }

    /// The positions of the rules that continue. A packet's trace has a bit for each, in this order.
    /// The guard's rules get only the bits that the others leave.
    pub fn continue_rules(&self) -> Vec<usize> {
        let mut all = self.rules.iter().positions(|rule| rule.action.continues()).collect_vec();
        all.drain(..all.len().saturating_sub(MAX_CONTINUE_RULES));
        all
    }

    pub fn adaptive_pools(&self) -> impl Iterator<Item = (&Name, &Pool)> {
        self.pools.iter().filter(|(_, pool)| pool.balance() == PoolBalance::Adaptive)
    }

    pub fn spilling_pools(&self) -> impl Iterator<Item = &Name> {
        self.pools.iter().filter(|(_, pool)| pool.spills()).map(|(name, _)| name)
    }

    /// Refuses a rule on this interface whose skb mark would be lost in generic XDP mode.
    pub fn check_marks_in_generic_mode(&self, interface: &DeviceName) -> Result<()> {
        self.rules_on(interface).try_for_each(|rule| rule.check_mark_in_generic_mode(interface))
    }

    /// The devices that an action may send a packet out of.
    pub fn egresses(&self, action: &Action) -> Vec<&DeviceName> {
        match action {
            Action::Forward(name) => self.forwards[name].devices().iter().collect(),
            Action::Route => self.interfaces.keys().collect(),
            Action::Pass
            | Action::Drop
            | Action::Reject
            | Action::Continue
            | Action::Challenge
            | Action::Tx
            | Action::Cpu(_)
            | Action::Xsk
            | Action::Program(_) => Vec::new(),
        }
    }

    /// The policy's interfaces, and the devices of its `forward:` targets.
    pub fn devices(&self) -> BTreeSet<&DeviceName> {
        self.interfaces.keys().chain(self.forward_devices()).collect()
    }

    pub fn forward_devices(&self) -> BTreeSet<&DeviceName> {
        self.forwards.values().flat_map(Forward::devices).collect()
    }

    /// The other XDP programs that the policy's actions name.
    pub fn programs(&self) -> BTreeSet<&Name> {
        let of_interfaces =
            self.interfaces.values().flat_map(|interface| interface.actions().map(|keyed| keyed.1));
        let actions = of_interfaces.chain(self.rules.iter().map(|rule| &rule.action));
        actions
            .filter_map(|action| if let Action::Program(name) = action { Some(name) } else { None })
            .collect()
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        self.rules.iter().filter_map(|rule| rule.expires_at).min()
    }

    pub(crate) fn expire(&mut self, now: Time) {
        self.rules.retain(|rule| rule.expires_at.is_none_or(|time| time > now));
    }
}
