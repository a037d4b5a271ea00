//! Stores and reads one generation of the layers: the current one, or the one to roll back to.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};
use xdpd_policy::{
    DeviceName, Digest, Entries, Holder, Layers, List, Name, Policy, Reason, Rule, RuntimeLayer,
};

use super::blobs::{Blobs, digest};
use super::edits::HolderRows;
use super::file_layer;
use crate::store::database::StoreResult;

pub const CURRENT: u32 = 0;
pub const ROLLBACK: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<'a> {
    policy: Cow<'a, Policy>,
    /// In the order of the rules.
    rule_holders: Vec<Holder>,
    detached: Cow<'a, BTreeSet<DeviceName>>,
    lists: Digests,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    guard_rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    fleet_rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    list_reasons: Vec<(Name, Holder, Reason)>,
}

/// The hash of each list, by set and holder. The config file counts as a holder.
type Digests = Vec<(Name, Holder, Digest)>;

pub fn lists(layers: &Layers) -> impl Iterator<Item = (&Name, &Holder, &Arc<List>)> {
    layers.sets.iter().flat_map(|(name, set)| {
        let holdings =
            set.holders().filter(|(holder, _)| set.config.is_some() || *holder != Holder::file());
        holdings.map(move |(holder, entries)| (name, holder, entries.list()))
    })
}

fn digests(layers: &Layers) -> Digests {
    lists(layers).map(|(set, holder, list)| (set.clone(), holder.clone(), list.digest())).collect()
}

fn list_reasons(layers: &Layers) -> Vec<(Name, Holder, Reason)> {
    let holdings =
        layers.sets.iter().flat_map(|(name, set)| set.runtime.iter().map(move |held| (name, held)));
    let with_reason = holdings.filter_map(|(name, (holder, entries))| {
        entries.list_reason.clone().map(|reason| (name.clone(), holder.clone(), reason))
    });
    with_reason.collect()
}

/// Pairs each runtime holder's entries in the old layers with its entries in the new.
pub fn holdings(both: [Option<&Layers>; 2]) -> BTreeMap<(&Name, &Holder), [Option<&Entries>; 2]> {
    let mut holdings = BTreeMap::<_, [_; 2]>::new();
    for (side, layers) in both.into_iter().enumerate() {
        for (name, set) in layers.into_iter().flat_map(|layers| &layers.sets) {
            for (holder, entries) in &set.runtime {
                holdings.entry((name, holder)).or_default()[side] = Some(entries);
            }
        }
    }
    holdings
}

/// Writes what differs from `old`, which is what the database holds.
pub fn write(
    db: &Connection,
    blobs: &mut Blobs,
    generation: u32,
    old: Option<&Layers>,
    new: Option<&Layers>,
) -> StoreResult<()> {
    for ((set, holder), [old, new]) in holdings([old, new]) {
        HolderRows { generation, set, holder }.write(db, old, new)?;
    }
    let Some(new) = new else {
        if old.is_some() {
            db.execute("DELETE FROM generations WHERE generation = ?", [generation])?;
            db.execute("DELETE FROM files WHERE generation = ?", [generation])?;
        }
        return Ok(());
    };
    if old.is_none_or(|old| !Arc::ptr_eq(&old.file, &new.file)) {
        let document = file_layer::to_json(new)?;
        let row = params![generation, document, digest(document.as_bytes())];
        db.execute("REPLACE INTO files VALUES (?, ?, ?)", row)?;
    }
    if old.is_none_or(|old| {
        !Arc::ptr_eq(&old.runtime, &new.runtime)
            || !Arc::ptr_eq(&old.guard, &new.guard)
            || !Arc::ptr_eq(&old.fleet, &new.fleet)
            || digests(old) != digests(new)
            || list_reasons(old) != list_reasons(new)
    }) {
        lists(new).try_for_each(|(_, _, list)| blobs.write(db, list.digest(), list.packed()))?;
        let RuntimeLayer { policy, detached } = &*new.runtime;
        let document = serde_json::to_string(&Document {
            policy: Cow::Borrowed(policy),
            rule_holders: policy.rules.iter().map(|rule| rule.holder.clone()).collect(),
            detached: Cow::Borrowed(detached),
            lists: digests(new),
            guard_rules: new.guard.iter().map(|rule| Rule::clone(rule)).collect(),
            fleet_rules: new.fleet.iter().map(|rule| Rule::clone(rule)).collect(),
            list_reasons: list_reasons(new),
        })?;
        db.prepare_cached("REPLACE INTO generations VALUES (?, ?)")?
            .execute(params![generation, document])?;
    }
    Ok(())
}

pub fn read(db: &Connection, blobs: &mut Blobs, generation: u32) -> StoreResult<Option<Layers>> {
    let sql = "SELECT document FROM generations WHERE generation = ?";
    let document = db.query_row(sql, [generation], |row| row.get::<_, String>(0)).optional()?;
    let Some(document) = document else { return Ok(None) };
    let Document { policy, rule_holders, detached, lists, guard_rules, fleet_rules, list_reasons } =
        serde_json::from_str(&document)?;
    let sql = "SELECT document, digest FROM files WHERE generation = ?";
    let (file, checksum): (String, Digest) =
        db.query_row(sql, [generation], |row| row.try_into())?;
    if digest(file.as_bytes()) != checksum {
        return Err("the stored config fails its checksum".into());
    }
    let mut layers = file_layer::from_json(&file)?;
    layers.runtime = runtime_layer(policy.into_owned(), rule_holders, detached.into_owned());
    let held_by = |holder: &Holder, rules: Vec<Rule>| {
        rules.into_iter().map(|rule| Arc::new(Rule { holder: holder.clone(), ..rule })).collect()
    };
    layers.guard = held_by(Holder::guard(), guard_rules);
    layers.fleet = held_by(Holder::fleet(), fleet_rules);
    for (set, holder, digest) in lists {
        let list = blobs.read_list(db, digest)?;
        let read_edits = |entries: &mut _| {
            HolderRows { generation, set: &set, holder: &holder }.read(db, entries)
        };
        put_list(&mut layers, &set, &holder, list, read_edits)?;
    }
    for (set, holder, reason) in list_reasons {
        layers.sets.entry(set).or_default().held_by_mut(&holder).list_reason = Some(reason);
    }
    Ok(Some(layers))
}

pub fn runtime_layer(
    mut policy: Policy,
    rule_holders: impl IntoIterator<Item = Holder>,
    detached: BTreeSet<DeviceName>,
) -> Arc<RuntimeLayer> {
    for (rule, holder) in policy.rules.iter_mut().zip(rule_holders) {
        Arc::make_mut(rule).holder = holder;
    }
    Arc::new(RuntimeLayer { policy, detached })
}

/// Gives a holder its list. The file holder has no stored edits, so it skips `read_edits`.
pub fn put_list(
    layers: &mut Layers,
    name: &Name,
    holder: &Holder,
    list: Arc<List>,
    read_edits: impl FnOnce(&mut Entries) -> StoreResult<()>,
) -> StoreResult<()> {
    let set = layers.sets.entry(name.clone()).or_default();
    if holder != Holder::file() {
        *set.held_by_mut(holder) = list.into();
        return read_edits(set.held_by_mut(holder));
    }
    let missing = || format!("the config lacks set {name}");
    let config = set.config.as_ref().ok_or_else(missing)?;
    set.file = config.with_inline(list);
    Ok(())
}
