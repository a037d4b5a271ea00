//! Finds the events between two states of the sets.
//!
//! A single entry stores when it was added, so only its end is an event. A list's entries have no
//! such time, so their start is an event too.

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::text::keywords;
use xdpd_policy::{Entries, Hold, Set, Sets, Time};

/// An event with more prefixes is split into several rows.
const MAX_PREFIXES: usize = 32_768;

keywords! {
    /// `Filled` names no prefix: the holder had no entries, and its whole list arrived at once.
    Kind, "an event": Filled = "filled", Listed = "listed", Removed = "removed", Expired = "expired",
    Replaced = "replaced"
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub at: Time,
    pub set: String,
    pub holder: String,
    pub kind: Kind,
    /// This and the next two fields are set only for entries that have ended.
    pub reason: Option<String>,
    pub added_at: Option<Time>,
    pub expires_at: Option<Time>,
}

/// An event, and its prefixes in packed form.
pub type Row = (Event, Vec<u8>);

pub fn between(before: &Sets, after: &Sets, at: Time) -> Vec<Row> {
    let (none, mut rows) = (Set::default(), Vec::new());
    for name in before.keys().merge(after.keys()).dedup() {
        let [old, new] = [before, after].map(|sets| sets.get(name).unwrap_or(&none));
        for (holder, old, new) in old.paired_with(new) {
            for (Group { kind, at, hold }, prefixes) in groups(old, new, at) {
                let event = Event {
                    at,
                    set: name.to_string(),
                    holder: holder.to_string(),
                    kind,
                    reason: hold.as_ref().and_then(|hold| Some(old.reason_of(hold)?.to_string())),
                    added_at: hold.as_ref().and_then(Hold::added_at),
                    expires_at: hold.and_then(|hold| hold.expiry),
                };
                let pieces =
                    prefixes.chunks(MAX_PREFIXES).chain(prefixes.is_empty().then_some(&[][..]));
                rows.extend(pieces.map(|piece| (event.clone(), packed(piece))));
            }
        }
    }
    rows
}

#[derive(PartialEq, Eq, Hash)]
struct Group {
    kind: Kind,
    at: Time,
    /// The reason and the times of the entries, if they have ended.
    hold: Option<Hold>,
}

/// Groups the changes into events. Endings come first, so a replaced entry ends and then begins.
fn groups(old: &Entries, new: &Entries, at: Time) -> Vec<(Group, Vec<Prefix>)> {
    if old.is_empty() {
        let mut holds = new.singles().filter_map(|prefix| new.hold(prefix));
        let has_list = !new.list().prefixes().is_empty();
        let has_undated = has_list || holds.any(|hold| needs_event(&hold, at));
        let filled = Group { kind: Kind::Filled, at, hold: None };
        return Vec::from_iter(has_undated.then_some((filled, Vec::new())));
    }
    let (mut ended, mut listed) = (HashMap::<_, Vec<_>>::default(), Vec::new());
    for (prefix, then, now) in new.changes_since(old) {
        // The entry's expiry has changed and nothing else, which is no event.
        if then.as_ref().zip(now.as_ref()).is_some_and(|(then, now)| then.origin == now.origin) {
            continue;
        }
        listed.extend(now.as_ref().filter(|hold| needs_event(hold, at)).map(|_| prefix));
        let Some(then) = then else { continue };
        let (kind, at) = match then.expiry.filter(|&expiry| expiry <= at) {
            Some(expiry) => (Kind::Expired, expiry),
            None if now.is_some() => (Kind::Replaced, at),
            None => (Kind::Removed, at),
        };
        ended.entry(Group { kind, at, hold: Some(then) }).or_default().push(prefix);
    }
    let listed =
        (!listed.is_empty()).then_some((Group { kind: Kind::Listed, at, hold: None }, listed));
    ended.into_iter().chain(listed).collect()
}

/// Returns whether an entry's start must be logged. A list's entry has no `added_at`, and an entry
/// that arrives late, by a rollback or from the fleet, has an `added_at` that is too early.
fn needs_event(hold: &Hold, at: Time) -> bool {
    hold.added_at().is_none_or(|added_at| added_at.after_seconds(1) < at)
}

fn packed(prefixes: &[Prefix]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prefixes.iter().for_each(|prefix| prefix.pack(&mut bytes));
    bytes
}
