//! Decides which rules share a chunk.
//!
//! A chunk is worth reading only if every field has some match in it. In policy order, one rule that
//! ignores the source and another that ignores the destination would keep their chunk alive for
//! every packet. So rules are grouped by the field in which they turn away most packets. Each group
//! stays in policy order, which lets a search end soon after its first match.

use std::sync::Arc;

use itertools::{Either, Itertools};
use xdpd_abi::fields::Field;
use xdpd_abi::tables::CHUNK_RULES;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::Rule;
use xdpd_policy::criteria::Criterion;

/// The rules' priorities by position. Each chunk is in priority order, and so are their first rules.
pub fn positions(rules: &[Arc<Rule>]) -> Vec<usize> {
    // A last chunk that is not full has to stay last, so it takes the rules that matter least.
    let whole = &rules[..rules.len() / CHUNK_RULES * CHUNK_RULES];
    let mut telling = vec![(usize::MAX, None); whole.len()];
    for field in whole.iter().flat_map(|rule| &rule.matches).map(|it| it.field()).unique() {
        for (least, reach) in telling.iter_mut().zip(reaches(whole, field)) {
            *least = (reach, Some(field)).min(*least);
        }
    }
    // A chunk of wide rules is read for most packets, so those stay out of the others.
    let kind = |&rule: &usize| (telling[rule].1, telling[rule].0 > whole.len() / CHUNK_RULES);
    let groups = (0..whole.len()).into_group_map_by(kind);
    let (mut chunks, mut left_over) = (Vec::<&[_; CHUNK_RULES]>::new(), Vec::<usize>::new());
    for group in groups.values() {
        let (full, rest) = group.as_chunks();
        chunks.extend(full);
        left_over.extend(rest);
    }
    left_over.sort_unstable();
    chunks.extend(left_over.as_chunks().0);
    chunks.into_iter().sorted().flatten().copied().chain(whole.len()..rules.len()).collect()
}

/// How many of some likely values each rule accepts in a field. The middle of each rule's range is
/// one. The value that most rules accept weighs as much as all those, since it keeps most chunks alive.
fn reaches(rules: &[Arc<Rule>], field: Field) -> Vec<usize> {
    let criteria = rules.iter().map(|rule| rule.criterion(field)).collect_vec();
    let all = || criteria.iter().filter_map(|it| spans(it));
    let middles = all().filter_map(|mut it| it.next()).map(|(first, last)| first.midpoint(last));
    let middles = middles.sorted_unstable().collect_vec();
    let deepest = deepest(all().flatten());
    let reach = |(first, last): (u128, u128)| {
        middles.partition_point(|&it| it <= last) - middles.partition_point(|&it| it < first)
            + usize::from((first..=last).contains(&deepest)) * rules.len()
    };
    criteria.iter().map(|it| spans(it).map_or(usize::MAX, |it| it.map(reach).sum())).collect()
}

/// The value that is in most spans.
fn deepest(spans: impl Iterator<Item = (u128, u128)>) -> u128 {
    let (mut firsts, mut lasts): (Vec<_>, Vec<_>) = spans.unzip();
    firsts.sort_unstable();
    lasts.sort_unstable();
    let depth = |&(begun, &first): &(usize, &u128)| begun - lasts.partition_point(|&it| it < first);
    firsts.iter().enumerate().max_by_key(depth).map_or(0, |(_, &first)| first)
}

/// The first and last value of each range that it accepts. `None` if that may be anything.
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
