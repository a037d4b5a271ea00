//! Remembers recently removed entries, so that a load that began earlier does not restore them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::Vector;
use xdpd_lists::Prefix;
use xdpd_policy::{Holder, HolderFilter, Name};

use super::change::Change;

const MAX_AGE: Duration = Duration::from_secs(3600);
/// Counted in prefixes; about 5 MB. The limit does not apply while a load is running.
const MAX_WEIGHT: usize = 1 << 18;

struct Record {
    at: Instant,
    set: Name,
    holders: HolderFilter,
    prefixes: Vec<Prefix>,
}

impl Record {
    /// The record itself takes as much memory as a few prefixes.
    fn weight(&self) -> usize {
        self.prefixes.len() + 7
    }
}

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct RecentEdits {
    records: Vector<Arc<Record>>,
    weight: usize,
}

impl RecentEdits {
    pub fn record(&mut self, change: &Change) {
        let Change::RemoveEntries { set, holders, prefixes } = change else { return };
        let (set, holders, prefixes) = (set.clone(), holders.clone(), prefixes.clone());
        let record = Record { at: Instant::now(), set, holders, prefixes };
        self.weight += record.weight();
        self.records.push_back(Arc::new(record));
    }

    /// Returns the prefixes that were removed from one holder's entries of a set since `start`.
    pub fn since(
        &self,
        start: Instant,
        set: &Name,
        holder: &Holder,
    ) -> impl Iterator<Item = Prefix> {
        let records = self.records.iter().filter(move |record| {
            record.at >= start && record.set == *set && record.holders.accepts(holder)
        });
        records.flat_map(|record| record.prefixes.iter().copied())
    }

    /// Drops the records that are too old or too many. Returns whether there were any.
    pub fn forget_old(&mut self, is_loading: bool) -> bool {
        let before = self.weight;
        while let Some(oldest) = self.records.front()
            && (oldest.at.elapsed() > MAX_AGE || !is_loading && self.weight > MAX_WEIGHT)
        {
            self.weight -= oldest.weight();
            self.records.pop_front();
        }
        self.weight != before
    }
}
