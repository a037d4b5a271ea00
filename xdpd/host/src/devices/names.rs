//! Finds devices by their names and altnames, and explains why a name is not found.

use std::sync::Arc;

use itertools::Itertools;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{DeviceName, Layers, Policy};

use super::device::{Device, Host};

/// The longest name of a device. An altname can be longer.
const MAX_NAME_BYTES: usize = 15;

impl Host {
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.by_index(*self.indexes.get(name)?)
    }

    /// Returns the Ethernet device of that name, or an error that says why there is none.
    pub fn ethernet(&self, name: &str) -> Result<&Device> {
        match self.device(name) {
            Some(device) if device.is_ethernet => Ok(device),
            Some(_) => Err(error!(Refused, "{name} is not an Ethernet interface")),
            None => Err(error!(NotFound, "there is no interface {name}; {}", advice(name))),
        }
    }

    pub fn is_same_device(&self, one: &str, other: &str) -> bool {
        let index = |name| self.indexes.get(name);
        one == other || (index(one).is_some() && index(one) == index(other))
    }

    /// Returns the name in `known` that refers to the same device as `name`, or else `name` itself.
    pub fn name_among<'a>(
        &self,
        name: &DeviceName,
        known: impl IntoIterator<Item = &'a DeviceName>,
    ) -> DeviceName {
        let same = known.into_iter().filter(|other| self.is_same_device(name, other));
        same.max_by_key(|&other| other == name).unwrap_or(name).clone()
    }

    /// Returns an error message if the policy also lists this interface under another name.
    pub fn twin(&self, name: &DeviceName, policy: &Policy) -> Option<String> {
        let mut others = policy.interfaces.keys().filter(|&other| other != name);
        let twin = others.find(|other| self.is_same_device(other, name));
        twin.map(|twin| format!("{name} and {twin} are names of one interface; keep one"))
    }

    /// Renames interfaces in the runtime layer to the names that the config file uses for them.
    pub fn use_names_of_file(&self, layers: &mut Layers) {
        let (file, runtime) = (layers.file.clone(), layers.runtime.clone());
        for old in runtime.policy.interfaces.keys().chain(&runtime.detached) {
            let new = self.name_among(old, file.policy.interfaces.keys());
            if new == *old {
                continue;
            }
            let runtime = Arc::make_mut(&mut layers.runtime);
            if let Some(overrides) = runtime.policy.interfaces.remove(old) {
                runtime.policy.interfaces.entry(new.clone()).or_insert(overrides);
            }
            if runtime.detached.remove(old) {
                runtime.detached.insert(new);
            }
        }
    }

    /// Fills in the parts of a policy that depend on this host: `aliases` and `may_forward_syns`.
    /// Returns the same `Arc` if they are already right.
    pub fn complete(&self, policy: Arc<Policy>) -> Arc<Policy> {
        let in_rules = policy.rule_interfaces().into_iter().filter_map(|name| name.parse().ok());
        let interface_of = |name: &DeviceName| self.name_among(name, policy.interfaces.keys());
        let pairs = in_rules.map(|name: DeviceName| (name.clone(), interface_of(&name)));
        let aliases = pairs.filter(|(name, interface)| name != interface).collect();
        let may_forward_syns = policy.rules.iter().any(|rule| rule.syncookies)
            && (self.routes() || policy.interfaces.keys().any(|name| self.is_bridged(name)));
        if aliases == policy.aliases && may_forward_syns == policy.may_forward_syns {
            return policy;
        }
        Arc::new(Policy { aliases, may_forward_syns, ..Policy::clone(&policy) })
    }

    /// Explains why `name` is no Ethernet device, and suggests a similar name. `None` if it is one.
    pub fn absence(&self, name: &str, policy: &Policy) -> Option<String> {
        let cause = self.ethernet(name).err()?;
        let others = self.indexes.keys().filter(|other| self.ethernet(other).is_ok());
        let distances = others.map(|other| (strsim::damerau_levenshtein(name, other), other));
        // Among equally close names, prefer one that the policy does not have yet.
        let closest = distances
            .min_by_key(|&(distance, other)| (distance, policy.interfaces.contains_key(&**other)));
        Some(match closest.filter(|(distance, _)| *distance <= 2 && self.device(name).is_none()) {
            Some((_, other)) => format!("{cause}. Is it a typo for {other}?"),
            None => cause.message,
        })
    }

    /// Returns a warning for each interface that a rule names but that is missing or not Ethernet.
    pub fn absences_in_rules(&self, policy: &Policy) -> Vec<String> {
        let names_in = |rule| policy.names_in(rule).map(move |(_, name)| (rule, name));
        let named = policy.rules.iter().map(Arc::as_ref).flat_map(names_in);
        let warnings = named.unique_by(|(_, name)| *name).filter_map(|(rule, name)| {
            Some(format!("rule {}: {}", rule.name, self.absence(name, policy)?))
        });
        warnings.collect()
    }
}

fn advice(name: &str) -> &'static str {
    if name.contains(['*', '?', '+', '%', '[']) {
        "xdpd takes no patterns, so name each interface"
    } else if name.contains('@') {
        "leave out the @ and what follows, which `ip link` only adds"
    } else if name.contains(',') {
        "name one interface at a time"
    } else if name.len() > MAX_NAME_BYTES {
        "only an altname can have over 15 bytes, and `ip link` lists those"
    } else {
        "`ip link` lists them"
    }
}
