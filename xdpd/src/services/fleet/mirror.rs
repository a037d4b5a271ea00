//! A copy of the fleet's records, and what a host has to change to agree with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::error::quoted;
use xdpd_policy::{
    Entries, Hold, Holder, Layers, Name, Oversight, Reason, Rule, Set, Time, outlasts,
};

use super::records::{EntryRecord, Key, Keys, RuleRecord, decode};
use crate::services::edits::Edit;

/// An unreadable record is stored as `None`. A newer xdpd may have written it, so the host keeps
/// its current entry or rule for that key.
#[derive(Default)]
pub struct Mirror {
    /// Each prefix has one record per holder. Nearly always that is a single record.
    entries: BTreeMap<Name, BTreeMap<Prefix, Vec<Claim>>>,
    /// Each rule with the revision that created it, which gives its position.
    rules: BTreeMap<Name, (i64, Option<Arc<Rule>>)>,
    /// Why a record cannot be read, by its key.
    pub unreadable: BTreeMap<Vec<u8>, String>,
    /// The `Hold` that was read last. Equal ones are cloned from it, to share their memory.
    latest: Hold,
    /// The prefixes that have changed since the mirror was last put in force.
    touched: BTreeMap<Name, BTreeSet<Prefix>>,
    pub has_new_rules: bool,
}

type Claim = (Holder, Option<Hold>);

/// Entries and rules that the cluster has lost and this host keeps. No record may shorten them.
#[derive(Default)]
pub struct Retained {
    entries: BTreeMap<Name, Entries>,
    rules: Arc<[Arc<Rule>]>,
}

impl Retained {
    pub fn of(layers: &Layers) -> Self {
        let held = |set: &Set| set.held_by(Holder::fleet()).clone();
        let shares = layers.sets.iter().map(|(name, set)| (name.clone(), held(set)));
        Self { entries: shares.collect(), rules: layers.fleet.clone() }
    }
}

impl Mirror {
    /// Applies one event. `value` has the bytes and the creation revision, or is `None` if deleted.
    pub fn take(&mut self, keys: &Keys, key: &[u8], value: Option<(&[u8], i64)>) {
        let outcome = match keys.parse(key) {
            Some(Key::Cluster) => Ok(()),
            Some(Key::Entry(set, prefix, by)) => {
                self.take_entry(set, prefix, by, value.map(|value| value.0))
            }
            Some(Key::Rule(name)) => self.take_rule(name, value),
            None => Err("this xdpd knows no such key".into()),
        };
        match outcome.err().filter(|_| value.is_some()) {
            Some(cause) => {
                let name = String::from_utf8_lossy(key);
                let name = quoted(name.strip_prefix(&keys.policy()).unwrap_or(&name));
                self.unreadable.insert(key.into(), format!("the record {name}: {cause}"))
            }
            None => self.unreadable.remove(key),
        };
    }

    fn take_entry(
        &mut self,
        set: Name,
        prefix: Prefix,
        by: Holder,
        value: Option<&[u8]>,
    ) -> Result<(), String> {
        self.touched.entry(set.clone()).or_default().insert(prefix);
        let of_set = self.entries.entry(set).or_default();
        let mut holds = of_set.remove(&prefix).unwrap_or_default();
        holds.retain(|(other, _)| *other != by);
        let record = value.map(decode::<EntryRecord>);
        if let Some(record) = &record {
            let hold = record.as_ref().ok().map(|record| record.hold_on_a_host(&by));
            if let Some(hold) = hold.as_ref().filter(|hold| **hold != self.latest) {
                self.latest = hold.clone();
            }
            holds.reserve_exact(1);
            holds.push((by, hold.map(|_| self.latest.clone())));
            holds.sort_by(|one, other| one.0.cmp(&other.0));
        }
        of_set.extend((!holds.is_empty()).then_some((prefix, holds)));
        record.transpose().map(drop)
    }

    fn take_rule(&mut self, name: Name, value: Option<(&[u8], i64)>) -> Result<(), String> {
        self.rules.remove(&name);
        self.has_new_rules = true;
        let Some((bytes, created)) = value else { return Ok(()) };
        let rule = decode(bytes).and_then(|RuleRecord { rule, .. }| {
            let rule = Rule { name: name.clone(), holder: Holder::fleet().clone(), ..rule };
            rule.validate().map(|()| Arc::new(rule)).map_err(|cause| cause.message)
        });
        self.rules.insert(name, (created, rule.clone().ok()));
        rule.map(drop)
    }

    fn claims(&self, set: &Name, prefix: Prefix) -> &[Claim] {
        self.entries.get(set).and_then(|of_set| of_set.get(&prefix)).map_or(&[], Vec::as_slice)
    }

    /// Merges the unexpired records of a prefix, from all its holders, into one `Hold`.
    fn recorded(&self, set: &Name, prefix: Prefix, now: Time) -> Option<Hold> {
        let holds = self.claims(set, prefix).iter().filter_map(|(_, hold)| hold.as_ref());
        holds.filter(|hold| outlasts(hold.expiry, Some(now))).cloned().reduce(|one, other| {
            let reasons = one.reason().into_iter().chain(other.reason()).join("; ");
            let added_at = one.added_at().max(other.added_at()).unwrap_or(now);
            Hold::new(one.merged(&other).expiry, added_at, Some(Reason::shortened(&reasons)))
        })
    }

    /// Makes the next [`Mirror::edits`] compare every record and every entry that the host has.
    pub fn touch_all(&mut self, layers: &Layers) {
        self.entries.retain(|_, of_set| !of_set.is_empty());
        for (name, of_set) in &self.entries {
            self.touched.entry(name.clone()).or_default().extend(of_set.keys());
        }
        for (name, set) in &layers.sets {
            let held = set.held_by(Holder::fleet()).singles();
            self.touched.entry(name.clone()).or_default().extend(held);
        }
        self.has_new_rules = true;
    }

    /// Returns whether a retained entry or rule would end sooner if only the records counted.
    pub fn lacks_some_of(&self, retained: &Retained) -> bool {
        let now = Time::now();
        let lacks = |name, prefix, expiry| {
            outlasts(expiry, self.recorded(name, prefix, now).map_or(Some(now), |hold| hold.expiry))
        };
        let mut rules = retained.rules.iter().filter(|rule| !self.rules.contains_key(&rule.name));
        rules.any(|rule| outlasts(rule.expires_at, Some(now)))
            || retained.entries.iter().any(|(name, entries)| {
                let is_lacking =
                    |prefix| entries.get(prefix).is_some_and(|end| lacks(name, prefix, end));
                entries.singles().any(is_lacking)
            })
    }

    /// Returns the edits for each set that has changed, and why any entries were left out.
    pub fn edits(
        &mut self,
        layers: &Layers,
        retained: &Retained,
    ) -> Vec<(Name, Vec<Edit>, Option<String>)> {
        let (now, touched) = (Time::now(), std::mem::take(&mut self.touched));
        let of_set = |(name, prefixes): (Name, BTreeSet<Prefix>)| {
            let (set, mut refusal) = (layers.sets.get(&name), None);
            let held = set.map_or(Entries::none(), |set| set.held_by(Holder::fleet()));
            let widths = set.map(|set| set.widths()).unwrap_or_default();
            let edit = |prefix| {
                let old = held.hold(prefix);
                let is_in_doubt = self.claims(&name, prefix).iter().any(|(_, hold)| hold.is_none());
                let floors = [
                    retained.entries.get(&name).and_then(|entries| entries.hold(prefix)),
                    old.clone().filter(|_| is_in_doubt),
                ];
                let floors =
                    floors.into_iter().flatten().filter(|hold| outlasts(hold.expiry, Some(now)));
                let longer = |one: Hold, other: Hold| {
                    if outlasts(one.expiry, other.expiry) { one } else { other }
                };
                let mut new = floors.chain(self.recorded(&name, prefix, now)).reduce(longer);
                if new.is_some()
                    && let Err(cause) = widths.check(prefix, Oversight::Trusted)
                {
                    (new, refusal) = (None, Some(cause.message));
                }
                (old != new).then_some((prefix, new))
            };
            let edits = prefixes.into_iter().filter_map(edit).collect();
            (name, edits, refusal)
        };
        touched.into_iter().map(of_set).collect()
    }

    /// Returns the rules to put in force: the retained ones, then the recorded ones, oldest first.
    pub fn rules(&self, layers: &Layers, retained: &Retained) -> Vec<Arc<Rule>> {
        let recorded = self.rules.iter().sorted_by_key(|(_, (created, _))| created);
        let recorded = recorded.filter_map(|(name, (_, rule))| {
            rule.as_ref().or_else(|| layers.fleet.iter().find(|held| held.name == *name))
        });
        let retained = retained.rules.iter().filter(|rule| !self.rules.contains_key(&rule.name));
        let now = Time::now();
        let rules = retained.chain(recorded);
        rules.filter(|rule| outlasts(rule.expires_at, Some(now))).cloned().collect()
    }
}
