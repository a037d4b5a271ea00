//! Works out who has held an address, from the logged events and the current sets.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;
use xdpd_lists::Prefix;
use xdpd_policy::{Holder, Sets, Time};
use xdpd_proto::v1::{Holding, WhyResponse};

use super::events::{Event, Kind};
use super::log::Log;

const MAX_EARLIER: usize = 100;

/// A period during which one holder held one entry.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Span {
    set: String,
    holder: String,
    prefix: Prefix,
    reason: Option<String>,
    /// `None` if the entry is older than the history.
    added_at: Option<Time>,
    expires_at: Option<Time>,
    end: Option<(Time, Kind)>,
}

pub fn why(log: &Log, sets: &Sets, address: Prefix, at: Option<Time>, now: Time) -> WhyResponse {
    let (mut horizon, mut note) = (log.horizon(now), log.problem.clone());
    let mut events = log.about(address).unwrap_or_else(|cause| {
        (horizon, note) = (now, Some(format!("the history cannot be read: {cause}")));
        Vec::new()
    });
    events.retain(|(event, _)| event.at >= horizon);
    let beyond_history = at.is_some_and(|at| at < horizon);
    let had_begun = |span: &Span| match (at, span.added_at) {
        (Some(at), Some(added_at)) => added_at <= at,
        _ => !beyond_history,
    };
    let has_ended = |span: &Span| span.end.is_some_and(|(end, _)| at.is_none_or(|at| end <= at));
    let spans =
        spans(events, sets, address).into_iter().filter(|span| has_ended(span) || had_begun(span));
    let (mut earlier, mut holdings): (Vec<_>, Vec<_>) = spans.partition(has_ended);
    holdings.sort_by(|a, b| (&a.set, a.prefix, &a.holder).cmp(&(&b.set, b.prefix, &b.holder)));
    earlier.sort_by_key(|span| Reverse(span.end));
    let describe = |span: Span| {
        let excluded_by = sets.get(&*span.set).and_then(|set| set.exclusion(address, sets));
        Holding {
            excluded_by: excluded_by.map(|prefix| prefix.to_string()),
            holder: Holder::from_stored(&span.holder).shown().into(),
            set: span.set,
            prefix: span.prefix.to_string(),
            reason: span.reason,
            added_at: span.added_at.map(|time| time.to_string()),
            expires_at: span.expires_at.map(|time| time.to_string()),
            ended_at: span.end.map(|end| end.0.to_string()),
            ending: span.end.map(|end| end.1.to_string()),
        }
    };
    WhyResponse {
        at: at.map(|time| time.to_string()),
        holdings: holdings.into_iter().map(describe).collect(),
        more_earlier: earlier.len().saturating_sub(MAX_EARLIER) as u64,
        earlier: earlier.into_iter().take(MAX_EARLIER).map(describe).collect(),
        history_since: horizon.to_string(),
        beyond_history,
        note: note.or(log.lacks_room.then(|| "the disk has no room for the history".into())),
        ..WhyResponse::default()
    }
}

fn spans(events: Vec<(Event, Option<Prefix>)>, sets: &Sets, address: Prefix) -> Vec<Span> {
    // When each prefix joined a holder's list. Prefix `None` is when the list was first filled.
    let mut listed = HashMap::<(String, String, Option<Prefix>), Time>::new();
    let listed_at = |listed: &HashMap<_, _>, set: &str, holder: &str, prefix| {
        let latest = |holder: &str| {
            let keys = [Some(prefix), None].map(|prefix| (set.into(), holder.into(), prefix));
            keys.iter().filter_map(|key| listed.get(key).copied()).max()
        };
        // Before state version 3, a load's events were logged under the holder's plain name.
        latest(holder).or_else(|| latest(Holder::from_stored(holder).shown()))
    };
    let mut spans = Vec::new();
    for (Event { at, set, holder, kind, reason, added_at, expires_at }, prefix) in events {
        match (kind, prefix) {
            (Kind::Filled | Kind::Listed, _) | (_, None) => {
                listed.extend([((set, holder, prefix), at)])
            }
            (_, Some(prefix)) => {
                let added_at = added_at.max(listed_at(&listed, &set, &holder, prefix));
                let end = Some((at, kind));
                spans.push(Span { set, holder, prefix, reason, added_at, expires_at, end });
            }
        }
    }
    let around = (0..=address.length()).map(|length| address.widened(length)).collect_vec();
    for (name, set) in sets {
        for (holder, entries) in set.holders().filter(|(_, entries)| !entries.is_empty()) {
            let held = around.iter().filter_map(|&prefix| Some((prefix, entries.hold(prefix)?)));
            spans.extend(held.map(|(prefix, hold)| Span {
                set: name.to_string(),
                holder: holder.to_string(),
                prefix,
                reason: entries.reason_of(&hold).map(ToString::to_string),
                added_at: hold.added_at().max(listed_at(&listed, name, holder, prefix)),
                expires_at: hold.expiry,
                end: None,
            }));
        }
    }
    // An expired entry's row may survive a restart and expire again, so drop duplicates.
    let key = |span: &Span| (span.set.clone(), span.holder.clone(), span.prefix, span.end);
    spans.into_iter().unique_by(key).collect()
}
