//! A copy of the fleet's records, and what a host has to change to agree with it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::error::quoted;
use xdpd_policy::{Entries, Hold, Holder, Layers, Name, Reason, Rule, Time, outlasts};

use super::records::{EntryRecord, Key, Keys, RuleRecord, decode};
use crate::sources::edits::Edit;

#[derive(Default)]
pub struct Mirror {
    /// Each prefix has a record for each holder, and nearly always one.
    entries: BTreeMap<Name, BTreeMap<Prefix, Vec<(Holder, Hold)>>>,
    /// With the revision that created it, which is its place.
    rules: BTreeMap<Name, (i64, Arc<Rule>)>,
    /// Why a record counts as absent, by its key.
    pub unreadable: BTreeMap<Vec<u8>, String>,
    /// The records of one change share an origin.
    latest: Hold,
    /// What has changed since it was last put in force.
    touched: BTreeMap<Name, BTreeSet<Prefix>>,
    pub touched_rules: BTreeSet<Name>,
}

impl Mirror {
    /// `value` is absent for a key that was deleted. It comes with the revision that created it.
    pub fn take(&mut self, keys: &Keys, key: &[u8], value: Option<(&[u8], i64)>) {
        let outcome = match keys.parse(key) {
            Some(Key::Cluster) => Ok(()),
            Some(Key::Entry(set, prefix, by)) => {
                self.take_entry(set, prefix, by, value.map(|it| it.0))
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
        let record = value.map(decode::<EntryRecord>).transpose();
        if let Ok(Some(record)) = &record {
            let hold = record.hold_on_a_host(&by);
            if hold != self.latest {
                self.latest = hold;
            }
            holds.reserve_exact(1);
            holds.push((by, self.latest.clone()));
            holds.sort_by(|one, other| one.0.cmp(&other.0));
        }
        of_set.extend((!holds.is_empty()).then_some((prefix, holds)));
        record.map(drop)
    }

    fn take_rule(&mut self, name: Name, value: Option<(&[u8], i64)>) -> Result<(), String> {
        self.rules.remove(&name);
        self.touched_rules.insert(name.clone());
        let Some((bytes, created)) = value else { return Ok(()) };
        let RuleRecord { rule, .. } = decode(bytes)?;
        let rule = Rule { name: name.clone(), holder: Holder::fleet().clone(), ..rule };
        rule.validate().map_err(|cause| cause.message)?;
        self.rules.insert(name, (created, Arc::new(rule)));
        Ok(())
    }

    /// All the holders of a prefix as one.
    fn wanted(&self, set: &Name, prefix: Prefix, now: Time) -> Option<Hold> {
        let holds = self.entries.get(set)?.get(&prefix)?.iter().map(|(_, hold)| hold);
        holds.filter(|hold| outlasts(hold.expiry, Some(now))).cloned().reduce(|one, other| {
            let reasons = one.reason().into_iter().chain(other.reason()).join("; ");
            let added_at = one.added_at().min(other.added_at()).unwrap_or(now);
            Hold::new(one.merged(&other).expiry, added_at, Some(Reason::shortened(&reasons)))
        })
    }

    /// Has the next [`Mirror::edits`] look at every record, and with `prunes` at all that the host has.
    pub fn touch_all(&mut self, layers: &Layers, prunes: bool) {
        self.entries.retain(|_, of_set| !of_set.is_empty());
        for (name, of_set) in &self.entries {
            self.touched.entry(name.clone()).or_default().extend(of_set.keys());
        }
        for (name, set) in layers.sets.iter().filter(|_| prunes) {
            self.touched
                .entry(name.clone())
                .or_default()
                .extend(set.held_by(Holder::fleet()).singles());
        }
    }

    /// Whether the host has something of which there is no record.
    pub fn lacks_some_of(&self, layers: &Layers) -> bool {
        let lacks =
            |name, prefix| self.entries.get(name).is_none_or(|it| !it.contains_key(&prefix));
        layers.fleet.iter().any(|rule| !self.rules.contains_key(&rule.name))
            || layers
                .sets
                .iter()
                .any(|(name, set)| set.held_by(Holder::fleet()).singles().any(|it| lacks(name, it)))
    }

    /// For each set that was touched: its edits, and why some entries were left out.
    ///
    /// With `keeps_lives`, no entry is made to end sooner than the host has it.
    pub fn edits(
        &mut self,
        layers: &Layers,
        keeps_lives: bool,
    ) -> Vec<(Name, Vec<Edit>, Option<String>)> {
        let (now, touched) = (Time::now(), std::mem::take(&mut self.touched));
        let of_set = |(name, prefixes): (Name, BTreeSet<Prefix>)| {
            let (set, mut refusal) = (layers.sets.get(&name), None);
            let held = set.map_or(Entries::none(), |set| set.held_by(Holder::fleet()));
            let widths = set.map(|set| set.widths()).unwrap_or_default();
            let edit = |prefix| {
                let (old, mut new) = (held.hold(prefix), self.wanted(&name, prefix, now));
                if let Some(Err(cause)) = new.as_ref().map(|_| widths.check(prefix)) {
                    (new, refusal) = (None, Some(cause.message));
                }
                if let (true, Some(old), Some(new)) = (keeps_lives, &old, &mut new) {
                    *new = old.merged(new);
                }
                (old != new).then_some((prefix, new))
            };
            let edits = prefixes.into_iter().filter_map(edit).collect();
            (name, edits, refusal)
        };
        touched.into_iter().map(of_set).collect()
    }

    /// In their order. With `keeps_others`, those of the host that no record has touched come first.
    pub fn rules(&self, layers: &Layers, keeps_others: bool) -> Vec<Arc<Rule>> {
        let is_other = |rule: &&Arc<Rule>| {
            keeps_others
                && !self.rules.contains_key(&rule.name)
                && !self.touched_rules.contains(&rule.name)
        };
        let recorded = self.rules.values().sorted_by_key(|(created, _)| created).map(|it| &it.1);
        let (all, now) = (layers.fleet.iter().filter(is_other).chain(recorded), Time::now());
        all.filter(|rule| outlasts(rule.expires_at, Some(now))).cloned().collect()
    }
}
