//! The single edits that were acknowledged lately, which a load keeps on top of its list.
//!
//! Comparing a set with how it was would miss some: a ban of an address that was a member already,
//! and any edit once another load has come between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::Vector;
use xdpd_lists::Prefix;

use super::change::Change;
use xdpd_policy::{Edit, Holder, Name};

const LONGEST: Duration = Duration::from_secs(3600);
/// In prefixes, or about 5 MB. It does not apply while a load is running.
const MOST_WEIGHT: usize = 1 << 18;

struct Record {
    at: Instant,
    set: Name,
    /// `None` for a removal from every holder.
    holder: Option<Holder>,
    prefixes: Vec<Prefix>,
    edit: Edit,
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
        let (set, holder, prefixes, edit) = match change {
            Change::AddEntries { set, holder, prefixes, hold } => {
                (set, Some(holder), prefixes, Edit::Added(hold.clone()))
            }
            Change::RemoveEntries { set, holder, prefixes } => {
                (set, holder.as_ref(), prefixes, Edit::Removed)
            }
            _ => return,
        };
        let (set, holder, prefixes) = (set.clone(), holder.cloned(), prefixes.clone());
        let record = Record { at: Instant::now(), set, holder, prefixes, edit };
        self.weight += record.weight();
        self.records.push_back(Arc::new(record));
    }

    /// In the order in which they were made.
    pub fn since(
        &self,
        start: Instant,
        set: &Name,
        holder: &Holder,
    ) -> impl Iterator<Item = (Prefix, &Edit)> {
        let records = self.records.iter().filter(move |it| {
            it.at >= start && it.set == *set && it.holder.as_ref().is_none_or(|it| it == holder)
        });
        records.flat_map(|record| record.prefixes.iter().map(|&prefix| (prefix, &record.edit)))
    }

    /// False if there was nothing to forget.
    pub fn forget_old(&mut self, is_loading: bool) -> bool {
        let before = self.weight;
        while let Some(oldest) = self.records.front()
            && (oldest.at.elapsed() > LONGEST || !is_loading && self.weight > MOST_WEIGHT)
        {
            self.weight -= oldest.weight();
            self.records.pop_front();
        }
        self.weight != before
    }
}
