//! Decides which rules share a word of 64.
//!
//! A word is worth reading only if every field has some match in it. In policy order, one rule that
//! ignores the source and another that ignores the destination would keep their word alive for
//! every packet. So rules are grouped by their most telling field, then by which others they
//! narrow down, and sorted by that field's value.

use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_policy::Rule;
use xdpd_policy::criteria::{Criterion, Group};

const TELLING: [Field; 8] = [
    Field::Src,
    Field::Dst,
    Field::Dport,
    Field::Sport,
    Field::SrcMac,
    Field::DstMac,
    Field::Vlan,
    Field::Length,
];

/// The rules' priorities by position. Each word is in priority order, and so are their first rules.
pub fn positions(rules: &[Arc<Rule>]) -> Vec<usize> {
    // For each telling field that a rule narrows down: the criterion, and where its values start.
    let narrowed = |rule| {
        TELLING.map(|field| {
            let criterion = Rule::criterion(rule, field);
            Some((criterion, narrow_start(criterion)?))
        })
    };
    let narrowed = rules.iter().map(|rule| narrowed(rule)).collect_vec();
    let mut sharing: HashMap<(usize, &Criterion), u32> = HashMap::default();
    for (field, narrow) in narrowed.iter().flat_map(|rule| rule.iter().enumerate()) {
        narrow.inspect(|(criterion, _)| *sharing.entry((field, criterion)).or_default() += 1);
    }
    let mut order = (0..rules.len()).collect_vec();
    order.sort_by_cached_key(|&priority| {
        let rule = &narrowed[priority];
        let candidates = rule.iter().enumerate().filter_map(|(field, narrow)| {
            narrow.map(|(criterion, start)| (sharing[&(field, criterion)], field, start))
        });
        candidates.min().map(|(_, field, start)| (field, rule.map(|it| it.is_some()), start))
    });

    // A last word that is not full has to stay last, so it takes the rules that matter least.
    let whole = rules.len() / 64 * 64;
    order.retain(|&priority| priority < whole);
    let words = order.chunks(64).map(|word| word.iter().copied().sorted().collect_vec()).sorted();
    words.flatten().chain(whole..rules.len()).collect()
}

/// Where a criterion's values start, if it accepts only a small share of them.
fn narrow_start(criterion: &Criterion) -> Option<u128> {
    match criterion {
        Criterion::Numbers(ranges) => {
            let count: u32 = ranges.iter().map(|(first, last)| last - first + 1).sum();
            ranges.first().filter(|_| count <= 256).map(|range| range.0.into())
        }
        Criterion::Addresses(Group { prefixes, sets }, _) => {
            let narrow = sets.is_empty() && prefixes.iter().all(|prefix| prefix.length() >= 8);
            prefixes.first().filter(|_| narrow).map(|prefix| prefix.bits())
        }
        Criterion::Anything | Criterion::Payloads(..) => None,
    }
}
