//! Makes changes on a copy of the layers, which is thrown away if anything goes wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xdpd_host::Host;
use xdpd_policy::error::{Error, Result, bail, error, one_line};
use xdpd_policy::{
    Action, DeviceName, Interface, Layers, Name, Overlay, Policy, Rule, RuntimeLayer, outlasts,
};

use super::change::Change;
use super::recent_edits::RecentEdits;
use super::request::Receipt;

pub struct Draft<'a> {
    pub layers: Layers,
    pub host: &'a Host,
    pub recent_edits: &'a RecentEdits,
    /// Gathers the warnings and counts.
    pub receipt: Receipt,
    /// Interfaces that have to end up attached.
    pub required: BTreeSet<DeviceName>,
}

impl<'a> Draft<'a> {
    pub fn new(layers: &Layers, host: &'a Host, recent_edits: &'a RecentEdits) -> Self {
        let (layers, receipt) = (layers.clone(), Receipt::default());
        Self { layers, host, recent_edits, receipt, required: BTreeSet::new() }
    }

    pub fn warn(&mut self, warning: String) {
        self.receipt.warnings.push(warning);
    }

    fn runtime(&mut self) -> &mut RuntimeLayer {
        Arc::make_mut(&mut self.layers.runtime)
    }

    pub fn apply(&mut self, change: &Change) -> Result<()> {
        let file = self.layers.file.clone();
        match change {
            Change::Attach(names, settings) => {
                names.iter().try_for_each(|name| self.attach(name, settings))?;
            }
            Change::Detach(names) => names.iter().try_for_each(|name| self.detach(name))?,
            Change::DetachAll => {
                let runtime = self.layers.runtime.clone();
                let mut all = file.policy.interfaces.keys().chain(runtime.policy.interfaces.keys());
                all.try_for_each(|name| self.detach(name))?;
            }
            Change::AddRule { rule, before } => self.add_rule(rule, before.as_ref())?,
            Change::ReplaceRule { rule, keeps_expiry } => self.replace_rule(rule, *keeps_expiry)?,
            Change::DeleteRule(name) => match self.layers.runtime.policy.rule_position(name) {
                Some(position) => drop(self.runtime().policy.rules.remove(position)),
                None if file.policy.rule_position(name).is_some() => {
                    return Err(self.owned_by_file(format_args!("rule {name}")));
                }
                None => {
                    self.check_not_guards_or_fleets(name)?;
                    self.warn(format!("there is no rule {name}"))
                }
            },
            Change::AddEntries { set, holder, prefixes, hold, oversight } => {
                self.add_entries(set, holder, prefixes, hold, *oversight)?
            }
            Change::RemoveEntries { set, holders, prefixes } => {
                self.remove_entries(set, holders, prefixes)?
            }
            Change::Follow { set, holder, edits } => {
                self.as_source(set, holder, |held| {
                    edits.iter().for_each(|(prefix, hold)| held.put(*prefix, hold.clone()))
                });
            }
            Change::Feed { set, holder, entries } => {
                self.as_source(set, holder, |held| *held = entries.clone())
            }
            Change::LoadSet { set, holder, entries, since, max_shrink } => {
                self.load_set(set, holder, entries, *since, *max_shrink)?
            }
            Change::DestroySet(name) => self.destroy_set(name)?,
            Change::SetPool(name, settings) => {
                overlay(&mut self.runtime().policy.pools, name, settings);
            }
            Change::DeletePool(name) => {
                let was_there = self.runtime().policy.pools.remove(name).is_some();
                self.deleted("pool", name, was_there, file.policy.pools.contains_key(name))?;
            }
            Change::SetForward(name, settings) => {
                for device in settings.devices() {
                    self.host.ethernet(device)?;
                }
                overlay(&mut self.runtime().policy.forwards, name, settings);
            }
            Change::DeleteForward(name) => {
                let was_there = self.runtime().policy.forwards.remove(name).is_some();
                self.deleted("forward", name, was_there, file.policy.forwards.contains_key(name))?;
            }
            Change::SetGuard(settings) => {
                let guard = &mut self.runtime().policy.guard;
                *guard = settings.over(guard);
            }
            Change::SetNetwork(name, settings) => {
                overlay(
                    self.runtime().policy.guard.networks.get_or_insert_default(),
                    name,
                    settings,
                );
            }
            Change::DeleteNetwork(name) => {
                let guard = &mut self.runtime().policy.guard;
                let mut networks = guard.networks.take().unwrap_or_default();
                let was_there = networks.remove(name).is_some();
                *guard = std::mem::take(guard).with_networks(networks);
                self.deleted(
                    "network",
                    name,
                    was_there,
                    file.policy.guard.networks().contains_key(name),
                )?;
            }
            Change::GuardRules(rules) => self.layers.guard = rules.clone(),
            Change::FleetRules(rules) => {
                self.layers.fleet = rules.clone();
                self.layers.drop_stale_sources();
            }
            Change::Reset { all } => {
                self.layers.runtime = Arc::default();
                self.reset_sets(*all);
            }
            Change::Reload(config) => {
                self.layers.replace_file(config);
                self.host.use_names_of_file(&mut self.layers);
            }
            Change::ReloadSet { set, config, entries } => self.reload_set(set, config, entries)?,
        }
        Ok(())
    }

    /// Returns the name by which the file or runtime layer knows the device with this (alt)name.
    fn interface_name(&self, name: &DeviceName) -> DeviceName {
        let (file, runtime) = (&self.layers.file.policy, &self.layers.runtime.policy);
        self.host.name_among(name, file.interfaces.keys().chain(runtime.interfaces.keys()))
    }

    fn attach(&mut self, name: &DeviceName, settings: &Interface) -> Result<()> {
        let name = &self.interface_name(name);
        self.host.ethernet(name)?;
        self.required.insert(name.clone());
        let in_file = self.layers.file.policy.interfaces.contains_key(name);
        let runtime = self.runtime();
        runtime.detached.remove(name);
        if in_file && settings.given().is_empty() {
            runtime.policy.interfaces.remove(name);
        } else {
            overlay(&mut runtime.policy.interfaces, name, settings);
        }
        Ok(())
    }

    fn detach(&mut self, name: &DeviceName) -> Result<()> {
        let name = &self.interface_name(name);
        self.required.remove(name);
        let was_runtime = self.runtime().policy.interfaces.remove(name).is_some();
        if self.layers.file.policy.interfaces.contains_key(name) {
            self.runtime().detached.insert(name.clone());
        } else if !was_runtime {
            self.host.ethernet(name)?;
        }
        Ok(())
    }

    fn add_rule(&mut self, rule: &Arc<Rule>, before: Option<&Name>) -> Result<()> {
        let (name, file) = (&rule.name, self.layers.file.clone());
        if file.policy.rule_position(name).is_some() {
            bail!(Exists, "{} has a rule {name} already; choose another name", self.file_name());
        }
        if self.layers.runtime.policy.rule_position(name).is_none() && self.is_fleets(name) {
            bail!(Exists, "the fleet has a rule {name} already; choose another name");
        }
        let before = before.filter(|other| {
            self.layers.runtime.policy.rule_position(other).is_some() || !self.is_fleets(other)
        });
        self.receipt.warnings.extend(rule.host_bit_warnings());
        let policy = &mut self.runtime().policy;
        let present = policy.rule_position(name);
        let mut rule = rule.clone();
        if let Some(old) = present.map(|position| policy.rules.remove(position)) {
            if *old != (Rule { expires_at: old.expires_at, ..Rule::clone(&rule) }) {
                bail!(
                    Exists,
                    "another rule is named {name}; use `xdpctl rule replace`, or choose another name"
                );
            }
            if !outlasts(rule.expires_at, old.expires_at) {
                rule = old;
            }
        }
        let end = policy.rules.len();
        let latest = match before.map(|other| (other, policy.rule_position(other))) {
            Some((_, Some(position))) => position,
            // If `before` is in the file, append: all runtime rules precede the file's.
            Some((other, None)) if file.policy.rule_position(other).is_none() => {
                self.check_not_guards(other)?;
                bail!(
                    NotFound,
                    "there is no other rule {other} to go before; see `xdpctl rule list`"
                )
            }
            _ => end,
        };
        self.runtime().policy.rules.insert(present.unwrap_or(end).min(latest), rule);
        Ok(())
    }

    fn replace_rule(&mut self, rule: &Rule, keeps_expiry: bool) -> Result<()> {
        let name = &rule.name;
        let Some(position) = self.layers.runtime.policy.rule_position(name) else {
            if self.layers.file.policy.rule_position(name).is_some() {
                let path = self.file_name();
                bail!(Refused, "rule {name} comes from {path}; change it there, and reload");
            }
            self.check_not_guards_or_fleets(name)?;
            bail!(NotFound, "there is no rule {name} to replace; use `xdpctl rule add`");
        };
        self.receipt.warnings.extend(rule.host_bit_warnings());
        let old = &mut self.runtime().policy.rules[position];
        let expires_at = if keeps_expiry { old.expires_at } else { rule.expires_at };
        *old = Arc::new(Rule { expires_at, ..rule.clone() });
        Ok(())
    }

    fn check_not_guards(&self, name: &Name) -> Result<()> {
        if self.layers.guard.iter().any(|rule| rule.name == *name) {
            bail!(
                Refused,
                "rule {name} is the guard's; spare sources with `xdpctl guard set --exclude`, or \
                 lift its rules with `xdpctl guard set --mode report`, or the same for its network"
            );
        }
        Ok(())
    }

    fn is_fleets(&self, name: &Name) -> bool {
        self.layers.fleet.iter().any(|rule| rule.name == *name)
    }

    fn check_not_guards_or_fleets(&self, name: &Name) -> Result<()> {
        self.check_not_guards(name)?;
        if self.is_fleets(name) {
            bail!(Refused, "rule {name} is the fleet's; use `xdpctl rule del {name} --fleet`");
        }
        Ok(())
    }

    /// Warns or fails if a deletion found nothing, or if the config file still has the thing.
    pub fn deleted(
        &mut self,
        what: &str,
        name: &Name,
        was_there: bool,
        in_file: bool,
    ) -> Result<()> {
        match (was_there, in_file) {
            (false, true) => return Err(self.owned_by_file(format_args!("{what} {name}"))),
            (false, false) => self.warn(format!("there is no {what} {name}")),
            (true, true) => {
                self.warn(format!("{what} {name} stays, as {} has it", self.file_name()))
            }
            (true, false) => {}
        }
        Ok(())
    }

    pub fn owned_by_file(&self, what: impl std::fmt::Display) -> Error {
        error!(Refused, "{what} comes from {}; remove it there, and reload", self.file_name())
    }

    fn file_name(&self) -> String {
        one_line(&self.layers.file.path.display().to_string())
    }

    /// Merges the layers. Fails if a deleted set, CPU pool or `forward:` target is still in use.
    pub fn resolve(&self, before: &Layers, policy: &Policy) -> Result<Policy> {
        let (file, runtime) = (&self.layers.file.policy, &self.layers.runtime.policy);
        let was_deleted = |action: &Action| match action {
            Action::Cpu(name) if policy.pools.contains_key(name) => {
                let gone = !file.pools.contains_key(name) && !runtime.pools.contains_key(name);
                gone.then(|| format!("pool {name}"))
            }
            Action::Forward(name) if policy.forwards.contains_key(name) => {
                let gone =
                    !file.forwards.contains_key(name) && !runtime.forwards.contains_key(name);
                gone.then(|| format!("forward {name}"))
            }
            _ => None,
        };
        let set_was_deleted =
            |name: &&Name| before.sets.contains_key(*name) && !self.layers.sets.contains_key(*name);
        // The file's own references were checked when it was read.
        for rule in &runtime.rules {
            let set = rule.sets().map(|(_, name)| name).find(set_was_deleted);
            let set = set.map(|name| format!("set {name}"));
            if let Some(what) = was_deleted(&rule.action).or(set) {
                let name = &rule.name;
                bail!(Refused, "{what} is in use by runtime rule {name}; delete that rule first");
            }
        }
        if let Some(name) = runtime.guard.excluded_sets().find(set_was_deleted) {
            bail!(Refused, "set {name} is in use by the guard; give it another --exclude first");
        }
        for (name, network) in runtime.guard.networks() {
            if let Some(set) = network.sets().find(set_was_deleted) {
                bail!(
                    Refused,
                    "set {set} is in use by network {name}; give it other --prefixes first"
                );
            }
        }
        for (name, interface) in &runtime.interfaces {
            if let Some(what) = interface.actions().iter().find_map(|named| was_deleted(named.1)) {
                bail!(
                    Refused,
                    "{what} is in use by interface {name}; give it another action first"
                );
            }
        }
        self.layers.resolve()
    }
}

fn overlay<K: Ord + Clone, T: Overlay>(layer: &mut BTreeMap<K, T>, name: &K, settings: &T) {
    let present = layer.entry(name.clone()).or_default();
    *present = settings.over(present);
}
