//! One holder's entries in a set: a bulk list, and single edits on top of it.
//!
//! Cloning is cheap, and so is finding what differs between a clone and its original. A change is
//! therefore made on a clone, and the kernel and the database each catch up with the difference.

use std::sync::{Arc, LazyLock};

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use itertools::Itertools;
use sha2::{Digest as _, Sha256};
use xdpd_lists::{Family, Prefix};

use crate::values::prefixes::inside;
use crate::{Hold, Reason, Time};

pub type Digest = [u8; 32];

/// Sorted prefixes that never expire.
#[derive(Debug)]
pub struct List {
    prefixes: Vec<Prefix>,
    digest: Digest,
}

impl List {
    /// Prefixes in each piece of [`List::packed`].
    const PIECE: usize = 32_768;

    pub fn new(mut prefixes: Vec<Prefix>) -> Self {
        prefixes.sort_unstable();
        prefixes.dedup();
        prefixes.shrink_to_fit();
        let mut list = Self { prefixes, digest: Digest::default() };
        list.digest = list.packed().fold(Sha256::new(), Sha256::chain_update).finalize().into();
        list
    }

    /// The SHA-256 of the packed form.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn packed(&self) -> impl Iterator<Item = Vec<u8>> {
        self.prefixes.chunks(Self::PIECE).map(|piece| {
            let mut bytes = Vec::new();
            piece.iter().for_each(|prefix| prefix.pack(&mut bytes));
            bytes
        })
    }

    /// The total length in bytes of the packed form.
    pub fn packed_len(&self) -> usize {
        let v4 = self.prefixes.partition_point(|prefix| prefix.family() == Family::V4);
        v4 * (1 + 4) + (self.prefixes.len() - v4) * (1 + 16)
    }

    pub fn prefixes(&self) -> &[Prefix] {
        &self.prefixes
    }

    pub fn has(&self, prefix: Prefix) -> bool {
        self.prefixes.binary_search(&prefix).is_ok()
    }
}

impl Default for List {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Added(Hold),
    /// Hides a prefix that is in the bulk list.
    Removed,
}

#[derive(Clone, Debug, Default)]
pub struct Entries {
    list: Arc<List>,
    /// The reason shown for entries without an origin, such as those of the bulk list.
    pub list_reason: Option<Reason>,
    edits: OrdMap<Prefix, Edit>,
    deadlines: OrdSet<(Time, Prefix)>,
    len: usize,
    singles_len: usize,
}

impl From<Arc<List>> for Entries {
    fn from(list: Arc<List>) -> Self {
        let (edits, deadlines, list_reason) = Default::default();
        Self { len: list.prefixes.len(), singles_len: 0, list, list_reason, edits, deadlines }
    }
}

impl Entries {
    pub fn none() -> &'static Self {
        static NONE: LazyLock<Entries> = LazyLock::new(Entries::default);
        &NONE
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The entries that were added one by one, and did not come with the list.
    pub fn singles(&self) -> impl Iterator<Item = Prefix> {
        self.edits.iter().filter(|(_, edit)| **edit != Edit::Removed).map(|(&prefix, _)| prefix)
    }

    pub fn singles_len(&self) -> usize {
        self.singles_len
    }

    pub fn list(&self) -> &Arc<List> {
        &self.list
    }

    pub fn has_same_list(&self, other: &Self) -> bool {
        self.list.digest == other.list.digest
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.has_same_list(other)
            && self.list_reason == other.list_reason
            && self.edits_since(other).next().is_none()
    }

    /// `Some` with the expiry if exactly this prefix is an entry.
    pub fn get(&self, prefix: Prefix) -> Option<Option<Time>> {
        match self.edits.get(&prefix) {
            Some(Edit::Added(hold)) => Some(hold.expiry),
            Some(Edit::Removed) => None,
            None => self.list.has(prefix).then_some(None),
        }
    }

    /// Returns the entry's hold if it was added singly, and `None` if it came with the list.
    pub fn single(&self, prefix: Prefix) -> Option<&Hold> {
        if let Edit::Added(hold) = self.edits.get(&prefix)? { Some(hold) } else { None }
    }

    pub fn hold(&self, prefix: Prefix) -> Option<Hold> {
        match self.edits.get(&prefix) {
            Some(Edit::Added(hold)) => Some(hold.clone()),
            Some(Edit::Removed) => None,
            None => self.list.has(prefix).then(Hold::default),
        }
    }

    pub fn reason_of<'a>(&'a self, hold: &'a Hold) -> Option<&'a Reason> {
        if hold.origin.is_some() { hold.reason() } else { self.list_reason.as_ref() }
    }

    /// Adds an entry or extends its life. Returns false if it already lasts that long.
    pub fn add(&mut self, prefix: Prefix, expiry: Option<Time>) -> bool {
        self.claim(prefix, &Hold::until(expiry))
    }

    /// Like [`Entries::add`], but also records when and why the entry was added.
    pub fn claim(&mut self, prefix: Prefix, new: &Hold) -> bool {
        let merged = match self.hold(prefix) {
            None => new.clone(),
            Some(old) if old.expiry.is_none() && self.list.has(prefix) => return false,
            Some(old) => match old.merged(new) {
                merged if merged == old => return false,
                merged => merged,
            },
        };
        self.put(prefix, Some(merged));
        true
    }

    pub fn remove(&mut self, prefix: Prefix) -> bool {
        let changes = self.get(prefix).is_some();
        if changes {
            self.put(prefix, None);
        }
        changes
    }

    /// Overwrites a prefix's entry with `hold`, or removes it if that is `None`.
    pub fn put(&mut self, prefix: Prefix, hold: Option<Hold>) {
        let (listed, expiry) = (self.list.has(prefix), hold.as_ref().map(|hold| hold.expiry));
        let is_as_listed = expiry == listed.then_some(None);
        let before = match is_as_listed {
            true => self.edits.remove(&prefix),
            false => self.edits.insert(prefix, hold.map_or(Edit::Removed, Edit::Added)),
        };
        match before {
            Some(Edit::Added(hold)) => {
                (self.len, self.singles_len) = (self.len - 1, self.singles_len - 1);
                hold.expiry.and_then(|time| self.deadlines.remove(&(time, prefix)));
            }
            Some(Edit::Removed) => {}
            None => self.len -= usize::from(listed),
        }
        if let Some(expiry) = expiry {
            self.len += 1;
            self.singles_len += usize::from(!is_as_listed);
            expiry.and_then(|time| self.deadlines.insert((time, prefix)));
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.get_min().map(|&(time, _)| time)
    }

    pub fn due(&self, now: Time) -> impl Iterator<Item = Prefix> {
        self.deadlines.iter().take_while(move |(time, _)| *time <= now).map(|&(_, prefix)| prefix)
    }

    /// Removes up to `max` expired entries, and returns how many it removed.
    pub fn expire(&mut self, now: Time, max: usize) -> usize {
        let due = self.due(now).take(max).collect_vec();
        due.iter().for_each(|&prefix| self.put(prefix, None));
        due.len()
    }

    /// Whether a single edit overrides what the bulk list says about the prefix.
    pub fn is_edited(&self, prefix: Prefix) -> bool {
        self.edits.contains_key(&prefix)
    }

    /// Estimates how many entries equal `region` or lie inside it. Counts at most `max` edits.
    pub fn count_inside(&self, region: Prefix, max: usize) -> usize {
        let edited = self.edits.range(region..=region.last_host()).take(max).count();
        inside(&self.list.prefixes, region).len() + edited
    }

    /// Returns each prefix whose edit differs from that in `earlier`, with its current edit.
    pub fn edits_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (Prefix, Option<&'a Edit>)> + 'a {
        earlier.edits.diff(&self.edits).map(|difference| match difference {
            DiffItem::Add(&prefix, edit) | DiffItem::Update { new: (&prefix, edit), .. } => {
                (prefix, Some(edit))
            }
            DiffItem::Remove(&prefix, _) => (prefix, None),
        })
    }

    /// Returns each prefix whose hold has changed since `earlier`, with the old and the new hold.
    pub fn changes_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (Prefix, Option<Hold>, Option<Hold>)> + 'a {
        let lists = (!self.has_same_list(earlier)).then(|| {
            let pairs = earlier.list.prefixes.iter().merge_join_by(&self.list.prefixes, Ord::cmp);
            pairs.filter(|pair| !pair.is_both()).map(|pair| (pair.is_left(), *pair.into_left()))
        });
        // Edited prefixes are left to `edited` below. An edit that is the same in both states
        // overrides the lists, so that prefix has not changed.
        let in_lists = lists.into_iter().flatten().filter_map(move |(was_listed, prefix)| {
            let is_edited = earlier.is_edited(prefix) || self.is_edited(prefix);
            let [then, now] = [was_listed, !was_listed].map(|listed| listed.then(Hold::default));
            (!is_edited).then_some((prefix, then, now))
        });
        let holds = |(prefix, _)| (prefix, earlier.hold(prefix), self.hold(prefix));
        let edited = self.edits_since(earlier).map(holds);
        in_lists.chain(edited.filter(|(_, then, now)| then != now))
    }

    /// The entries that are `region` or lie inside it, sorted.
    pub fn inside(&self, region: Prefix) -> impl Iterator<Item = (Prefix, Option<Time>)> {
        let listed = inside(&self.list.prefixes, region).iter();
        let edited = self.edits.range(region..=region.last_host());
        let pairs = listed.merge_join_by(edited, |listed, (edited, _)| listed.cmp(edited));
        pairs.filter_map(|pair| match pair.left_and_right() {
            (_, Some((&prefix, Edit::Added(hold)))) => Some((prefix, hold.expiry)),
            (Some(&prefix), None) => Some((prefix, None)),
            _ => None,
        })
    }

    /// The longest-prefix entry that contains all of `inner`.
    pub fn container(&self, inner: Prefix) -> Option<(Prefix, Option<Time>)> {
        // The last entry at or before `target` shares at least as many leading bits with it as any
        // containing entry does. So jump to that shared length, instead of trying every length.
        let mut target = inner;
        loop {
            let listed = &self.list.prefixes;
            let listed = listed[..listed.partition_point(|&prefix| prefix <= target)].last();
            let before = *listed.max(self.edits.get_prev(&target).map(|(prefix, _)| prefix))?;
            if before.family() != inner.family() {
                return None;
            }
            if !before.contains(inner) {
                let shared = (before.bits() ^ inner.bits()).leading_zeros();
                target = inner.widened(shared as u8);
            } else if let Some(expiry) = self.get(before) {
                return Some((before, expiry));
            } else {
                target = inner.widened(before.length().checked_sub(1)?);
            }
        }
    }
}
