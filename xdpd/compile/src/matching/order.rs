//! Decides which rules share a chunk.
//!
//! The program reads a chunk only if, in every match field, the packet matches one of its rules. In
//! policy order, one rule that ignores the source and another that ignores the destination would
//! make every packet read their chunk. So rules are grouped by their most selective field. Each
//! group stays in policy order, which lets a search end soon after its first match.

use std::sync::Arc;

use itertools::{Either, Itertools};
use xdpd_abi::fields::Field;
use xdpd_abi::tables::CHUNK_RULES;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::criteria::Criterion;
use xdpd_policy::{Match, Rule};

/// Returns the priority (index in `rules`) of the rule at each table position. Each chunk is sorted
/// by priority, and the chunks are sorted by their first rule.
pub fn positions(rules: &[Arc<Rule>]) -> Vec<usize> {
    // A last chunk that is not full has to stay last, so it takes the policy's last rules.
    let in_full_chunks = &rules[..rules.len() / CHUNK_RULES * CHUNK_RULES];
    let mut most_selective = vec![(usize::MAX, None); in_full_chunks.len()];
    for field in in_full_chunks.iter().flat_map(|rule| &rule.matches).map(Match::field).unique() {
        for (best, count) in most_selective.iter_mut().zip(match_counts(in_full_chunks, field)) {
            *best = (count, Some(field)).min(*best);
        }
    }
    // Broad rules get their own chunks, since most packets have to read a chunk that has one.
    let kind = |&rule: &usize| {
        (most_selective[rule].1, most_selective[rule].0 > in_full_chunks.len() / CHUNK_RULES)
    };
    let groups = (0..in_full_chunks.len()).into_group_map_by(kind);
    let (mut chunks, mut left_over) = (Vec::<&[_; CHUNK_RULES]>::new(), Vec::<usize>::new());
    for group in groups.values() {
        let (full, rest) = group.as_chunks();
        chunks.extend(full);
        left_over.extend(rest);
    }
    left_over.sort_unstable();
    chunks.extend(left_over.as_chunks().0);
    chunks.sort();
    chunks.into_iter().flatten().copied().chain(in_full_chunks.len()..rules.len()).collect()
}

/// Estimates how broad each rule is in `field`, by counting the probe values that it matches. The
/// probes are the midpoint of each rule's first range, and the value that most rules match. That
/// value weighs as much as all the midpoints, since it makes a packet read the most chunks.
fn match_counts(rules: &[Arc<Rule>], field: Field) -> Vec<usize> {
    let criteria = rules.iter().map(|rule| rule.criterion(field)).collect_vec();
    let all = || criteria.iter().filter_map(|criterion| spans(criterion));
    let middles =
        all().filter_map(|mut ranges| ranges.next()).map(|(first, last)| first.midpoint(last));
    let middles = middles.sorted_unstable().collect_vec();
    let most_covered = most_covered(all().flatten());
    let count = |(first, last): (u128, u128)| {
        middles.partition_point(|&middle| middle <= last)
            - middles.partition_point(|&middle| middle < first)
            + usize::from((first..=last).contains(&most_covered)) * rules.len()
    };
    let total = |criterion| spans(criterion).map_or(usize::MAX, |ranges| ranges.map(count).sum());
    criteria.iter().copied().map(total).collect()
}

/// Returns the value that the greatest number of spans contain.
fn most_covered(spans: impl Iterator<Item = (u128, u128)>) -> u128 {
    let (mut firsts, mut lasts): (Vec<_>, Vec<_>) = spans.unzip();
    firsts.sort_unstable();
    lasts.sort_unstable();
    let depth =
        |&(begun, &first): &(usize, &u128)| begun - lasts.partition_point(|&last| last < first);
    firsts.iter().enumerate().max_by_key(depth).map_or(0, |(_, &first)| first)
}

/// The bounds of each range that `criterion` matches. `None` if it is not just a list of ranges.
fn spans(criterion: &Criterion) -> Option<impl Iterator<Item = (u128, u128)>> {
    let of_prefix = |prefix: &Prefix| {
        let family = u128::from(prefix.family() == Family::V6) << 127;
        (family | prefix.bits() >> 1, family | prefix.last_bits() >> 1)
    };
    match criterion {
        Criterion::Numbers(ranges) => {
            Some(Either::Left(ranges.iter().map(|&(first, last)| (first.into(), last.into()))))
        }
        Criterion::Addresses(any, _) if any.sets.is_empty() => {
            Some(Either::Right(any.prefixes.iter().map(of_prefix)))
        }
        Criterion::Anything | Criterion::Addresses(..) | Criterion::Payloads(..) => None,
    }
}
