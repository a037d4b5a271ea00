//! Collects entries from the format readers, limits their number, and counts bad lines and
//! warnings.

pub(crate) mod selection;

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::time::SystemTime;

use derive_more::Display;
use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use crate::error::{Error, Result};
use crate::options::{ALLOW_EMPTY, SKIP_INVALID};
use crate::{Block, Options, Prefix};
use selection::Selection;

/// Without `skip_invalid`, reading stops after this many bad lines before the first good one.
const MAX_LEADING_BAD_LINES: u64 = 1000;

#[derive(Debug, Default)]
pub struct Summary {
    /// The number of prefixes appended. A range may give several.
    pub entries: u64,
    /// Entries with an expiry. They are not appended to the output.
    pub expiring: Vec<(Prefix, SystemTime)>,
    /// Bad lines, or bad elements in JSON and nftables lists.
    pub skipped: u64,
    /// At most one warning of each kind, with a count and the first line.
    pub warnings: Vec<String>,
    /// Prefixes shorter than /16 that had host bits set, which suggests a truncated line.
    pub wide_with_host_bits: BTreeSet<Prefix>,
}

/// A kind of warning.
#[derive(Clone, Copy, PartialEq, Display)]
pub(crate) enum Notice {
    #[display("cleared the host bits of a prefix")]
    HostBits,
    #[display("an IPv4-mapped prefix (::ffff:a.b.c.d/n) stays IPv6, and so matches no IPv4 packet")]
    MappedV4,
    #[display("ignored the timeout of an entry")]
    Timeout,
    #[display("merged the entries of another set into the first")]
    AnotherSet,
    #[display("took an HTML or XML page as an empty list")]
    WebPage,
    #[display(
        "loaded a range whose level is above 127, which in this format means \"allowed\"; remove such rows"
    )]
    Allowed,
    #[display("left out a value that is no address, though it resembles or stands among them")]
    NotAnAddress,
    #[display("left out a row whose country or autonomous system cannot be read")]
    NoCode,
    #[display("left out a totals row")]
    Totals,
    #[display("loaded an address from a line that says allow or except; remove such lines")]
    Exception,
    #[display("the header promises more records than follow; the download may be cut off")]
    FewerRecords,
}

struct NoticeCount {
    notice: Notice,
    first_line: u64,
    count: u64,
}

/// Appends entries to `out`. They are removed on drop, unless [`finish`](Self::finish) succeeded.
pub(crate) struct Collector<'a> {
    options: &'a Options,
    out: &'a mut Vec<Prefix>,
    /// The length to which `out` is truncated on drop.
    kept: usize,
    limit: usize,
    /// The index for finding duplicates. Built only at the limit, so ordinary lists pay nothing.
    distinct: Option<Distinct>,
    summary: Summary,
    pub has_entries: bool,
    /// Whether the input had more than comments and empty structure, such as an error message.
    has_content: bool,
    first_skipped: Option<Error>,
    notices: Vec<NoticeCount>,
    pub selection: Selection<'a>,
}

impl<'a> Collector<'a> {
    pub(crate) fn new(options: &'a Options, out: &'a mut Vec<Prefix>, limit: usize) -> Self {
        Self {
            options,
            kept: out.len(),
            out,
            limit,
            distinct: None,
            summary: Summary::default(),
            has_entries: false,
            has_content: false,
            first_skipped: None,
            notices: Vec::new(),
            selection: Selection::new(options),
        }
    }

    pub(crate) fn note_content(&mut self) {
        self.has_content = true;
    }

    #[inline]
    pub(crate) fn push(&mut self, line: u64, prefix: Prefix) -> Result {
        if !std::mem::replace(&mut self.has_entries, true) {
            self.refuse_bad_line()?;
        }
        if self.out.len() >= self.limit || self.distinct.is_some() {
            return self.push_if_new(line, prefix);
        }
        self.out.push(prefix);
        Ok(())
    }

    #[cold]
    fn push_if_new(&mut self, line: u64, prefix: Prefix) -> Result {
        let distinct = self.distinct.get_or_insert_with(|| Distinct::compact(self.out, self.kept));
        if !distinct.insert(self.out, prefix) {
            return Ok(());
        }
        if distinct.positions.len() > self.limit {
            return Err(self.too_many(line));
        }
        self.out.push(prefix);
        Ok(())
    }

    pub(crate) fn add(&mut self, line: u64, block: Block) -> Result {
        if block.cleared_host_bits() {
            self.note(line, Notice::HostBits);
            let wide = block.prefixes().filter(|prefix| prefix.length() < 16);
            self.summary.wide_with_host_bits.extend(wide);
        }
        if block.is_mapped_network() {
            self.note(line, Notice::MappedV4);
        }
        block.prefixes().try_for_each(|prefix| self.push(line, prefix))
    }

    /// The index that the next entry will get, for [`expire_from`](Self::expire_from).
    pub(crate) fn position(&self) -> usize {
        self.out.len()
    }

    /// Sets the expiry `time`, in RFC 3339 form, on the entries at `position` and after it.
    pub(crate) fn expire_from(&mut self, position: usize, line: u64, time: &str) -> Result {
        // At the limit, duplicates are removed, so `position` may be out of date.
        if self.distinct.is_some() || self.out.len() + self.summary.expiring.len() > self.limit {
            return Err(self.too_many(line));
        }
        let Ok(time) = humantime::parse_rfc3339(time) else {
            self.note(line, Notice::Timeout);
            return Ok(());
        };
        self.summary.expiring.extend(self.out.drain(position..).map(|prefix| (prefix, time)));
        Ok(())
    }

    pub(crate) fn too_many(&self, line: u64) -> Error {
        let cause = format!("there are more entries than the limit of {}", self.limit);
        // Line 0 stands for a MaxMind database, which has no lines.
        Error { line: (line > 0).then_some(line), cause }
    }

    /// Adds a value that has to be an address, prefix or range.
    pub(crate) fn add_text(&mut self, line: u64, text: &str) -> Result {
        match Block::parse(text) {
            Ok(block) => self.add(line, block),
            Err(flaw) => self.reject(line, || flaw.explain(text)),
        }
    }

    /// Records a bad line. Without `skip_invalid` the list fails, at the latest in `finish`.
    pub(crate) fn reject(&mut self, line: u64, cause: impl FnOnce() -> String) -> Result {
        self.summary.skipped += 1;
        let first = self.first_skipped.get_or_insert_with(|| Error::at(line, cause()));
        if !self.options.skip_invalid && self.summary.skipped > MAX_LEADING_BAD_LINES {
            return Err(first.clone());
        }
        if self.summary.skipped > self.limit as u64 {
            let cause = format!("there are more bad lines than the limit of {}", self.limit);
            return Err(Error::at(line, cause));
        }
        if self.has_entries { self.refuse_bad_line() } else { Ok(()) }
    }

    /// Fails if a bad line was seen and `skip_invalid` is off. The message suggests that option, so
    /// call this only once the list has a good entry.
    #[cold]
    fn refuse_bad_line(&mut self) -> Result {
        match self.first_skipped.take_if(|_| !self.options.skip_invalid) {
            Some(Error { line, cause }) => {
                Err(Error { line, cause: format!("{cause}; {SKIP_INVALID} loads the rest") })
            }
            None => Ok(()),
        }
    }

    pub(crate) fn note(&mut self, line: u64, notice: Notice) {
        match self.notices.iter_mut().find(|counted| counted.notice == notice) {
            Some(counted) => counted.count += 1,
            None => self.notices.push(NoticeCount { notice, first_line: line, count: 1 }),
        }
    }

    /// Refuses an HTML or XML page. With `allow_empty` and no entries so far, it only warns.
    pub(crate) fn web_page(&mut self, line: u64) -> Result {
        const CAUSE: &str = "this is an HTML or XML page, not a list";
        if self.has_entries {
            Err(Error::at(line, format!("from here on {CAUSE}: download it again")))
        } else if self.options.allow_empty {
            self.note(line, Notice::WebPage);
            Ok(())
        } else {
            Err(Error::at(line, format!("{CAUSE}: check the download")))
        }
    }

    /// Returns the summary, or the error that refuses the list. `outcome` is the reader's result.
    pub(crate) fn finish(mut self, outcome: Result) -> Result<Summary> {
        if let Some(first) = self.first_skipped.take_if(|_| !self.options.skip_invalid) {
            // Prefer an error about the whole list, which may be why the line was bad.
            return Err(outcome.err().unwrap_or(first));
        }
        outcome?;
        let skipped = self.first_skipped.take().map(|first| match self.summary.skipped {
            1 => format!("skipped 1 bad entry, on {first}"),
            count => format!("skipped {count} bad entries, the first on {first}"),
        });
        let missing = self.selection.missing();
        if !self.has_entries && !self.options.allow_empty {
            return Err(Error::whole(match (skipped, missing) {
                (Some(skipped), _) => format!("the list holds no addresses ({skipped})"),
                (None, Some(missing)) if self.selection.saw_network => missing,
                _ if self.has_content => {
                    "the list holds text, but no addresses: check the download".into()
                }
                _ => format!("the list holds no addresses; {ALLOW_EMPTY} accepts an empty list"),
            }));
        }
        let notices =
            self.notices.iter().map(|NoticeCount { notice, first_line, count }| match count {
                1 => format!("line {first_line}: {notice}"),
                _ => format!("line {first_line} and {} more: {notice}", count - 1),
            });
        let warnings = skipped.into_iter().chain(notices).chain(missing).collect();
        let entries = (self.out.len() - self.kept) as u64;
        self.kept = self.out.len();
        Ok(Summary { entries, warnings, ..std::mem::take(&mut self.summary) })
    }
}

impl Drop for Collector<'_> {
    fn drop(&mut self) {
        self.out.truncate(self.kept);
    }
}

/// A hash set of the output's prefixes. It stores indexes, which are smaller than prefixes.
struct Distinct {
    positions: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Distinct {
    /// Indexes `out`, and removes the duplicates after its first `kept` entries. Keeps the order.
    fn compact(out: &mut Vec<Prefix>, kept: usize) -> Self {
        let positions = HashTable::with_capacity(out.len());
        let mut distinct = Self { positions, hasher: DefaultHashBuilder::default() };
        let mut length = 0;
        for index in 0..out.len() {
            if distinct.insert(&out[..length], out[index]) || index < kept {
                out[length] = out[index];
                length += 1;
            }
        }
        out.truncate(length);
        distinct
    }

    /// Returns true if `prefix` is new. The caller must then store it at index `before.len()`.
    fn insert(&mut self, before: &[Prefix], prefix: Prefix) -> bool {
        let entry = self.positions.entry(
            self.hasher.hash_one(prefix),
            |&position| before[position as usize] == prefix,
            |&position| self.hasher.hash_one(before[position as usize]),
        );
        let Entry::Vacant(vacant) = entry else { return false };
        vacant.insert(before.len() as u32);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(numbers: &[u8]) -> Vec<Prefix> {
        numbers.iter().map(|&n| std::net::IpAddr::from([192, 0, 2, n]).into()).collect()
    }

    fn collect_up_to_four(out: &mut Vec<Prefix>, numbers: &[u8]) -> Result<u64, String> {
        let options = Options::default();
        let mut collector = Collector::new(&options, out, 4);
        let pushed = (1..).zip(hosts(numbers)).try_for_each(|(n, host)| collector.push(n, host));
        let summary = collector.finish(pushed);
        summary.map(|summary| summary.entries).map_err(|error| error.to_string())
    }

    #[test]
    fn duplicates_do_not_count_against_the_limit() {
        let mut out = hosts(&[9, 9]);
        assert_eq!(collect_up_to_four(&mut out, &[3, 3, 9, 2, 3, 1, 2]), Ok(3));
        assert_eq!(out, hosts(&[9, 9, 3, 2, 1]));
        assert_eq!(collect_up_to_four(&mut out, &[1, 9]), Ok(0));
    }

    #[test]
    fn earlier_entries_count_and_survive_a_refusal() {
        let mut out = hosts(&[9, 8, 9]);
        assert_eq!(
            collect_up_to_four(&mut out, &[1, 1, 2, 3]).unwrap_err(),
            "line 4: there are more entries than the limit of 4"
        );
        assert_eq!(out, hosts(&[9, 8, 9]));
    }
}
