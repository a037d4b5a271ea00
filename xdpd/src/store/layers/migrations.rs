//! Brings a state that an earlier release has stored up to this release's format.
//!
//! Opening a database changes nothing on disk, so that it works on a full one. The migrations run
//! on the state in memory, and the first save writes the result with the new version number.
//! Version 1 had other tables too, which `version_1.rs` reads.

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::{Entries, Set};

use crate::state::State;

pub fn migrate(state: &mut State, version: i32) {
    let before = state.pending.as_mut().map(|pending| &mut pending.before);
    let all_layers = before.into_iter().chain([&mut state.layers]);
    for set in all_layers.flat_map(|layers| layers.sets.values_mut()) {
        if version < 3 {
            separate_loads(set, version);
            unmap_addresses(set);
        }
    }
}

/// Separates a holder's loaded list from its single entries. Before version 3, a load replaced both
/// the list and the single entries.
fn separate_loads(set: &mut Set, version: i32) {
    let holders = set.runtime.keys().filter(|holder| !holder.is_reserved()).cloned().collect_vec();
    for holder in &holders {
        let (mut loaded, mut singles) = (set.held_by(holder).clone(), Entries::default());
        for prefix in loaded.singles().collect_vec() {
            // A single entry has `added_at`, except in version 1, whose loads never had an expiry.
            let hold = loaded
                .hold(prefix)
                .filter(|hold| version == 1 || hold.added_at().is_some() || hold.expiry.is_none());
            if hold.is_some() {
                loaded.remove(prefix);
                singles.put(prefix, hold);
            }
        }
        if !loaded.is_empty() {
            set.runtime.insert(holder.for_load(), loaded);
            set.runtime.insert(holder.clone(), singles);
        }
    }
}

/// Turns an IPv4-mapped address such as `::ffff:192.0.2.7` into IPv4. Before version 3 it was
/// stored as IPv6, where it matched no packet.
fn unmap_addresses(set: &mut Set) {
    for entries in set.runtime.values_mut() {
        let mapped = entries.inside(Prefix::mapped_v4());
        for (prefix, expiry) in mapped.filter(|(found, _)| found.unmapped() != *found).collect_vec()
        {
            entries.remove(prefix);
            entries.add(prefix.unmapped(), expiry);
        }
    }
}
