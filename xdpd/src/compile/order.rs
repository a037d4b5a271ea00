//! Decides which rules share a word of 64.
//!
//! A word is worth reading only if every field has some match in it. In policy order, one rule that
//! ignores the source and another that ignores the destination would keep their word alive for
//! every packet. So rules are grouped by their most telling field, then by which others they
//! narrow down, and sorted by that field's value.

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::tables::Field;

use crate::policy::criteria::{Criteria, Criterion};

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
pub fn positions(criteria: &[Criteria]) -> Vec<usize> {
    let mut sharing: HashMap<(usize, &Criterion), u32> = HashMap::default();
    for rule in criteria {
        for field in TELLING.map(|field| field as usize) {
            *sharing.entry((field, &rule[field])).or_default() += 1;
        }
    }
    let place = |rule: &Criteria| {
        let candidates = TELLING.iter().filter_map(|&field| {
            let criterion = &rule[field as usize];
            let start = narrow_start(criterion)?;
            Some((sharing[&(field as usize, criterion)], field as usize, start))
        });
        let narrow = TELLING.map(|field| narrow_start(&rule[field as usize]).is_some());
        candidates.min().map(|(_, field, start)| (field, narrow, start))
    };
    let mut order = (0..criteria.len()).collect_vec();
    order.sort_by_cached_key(|&priority| place(&criteria[priority]));

    // A last word that is not full has to stay last, so it takes the rules that matter least.
    let whole = criteria.len() / 64 * 64;
    order.retain(|&priority| priority < whole);
    let words = order.chunks(64).map(|word| word.iter().copied().sorted().collect_vec()).sorted();
    words.flatten().chain(whole..criteria.len()).collect()
}

/// Where a criterion's values start, if it accepts only a small share of them.
fn narrow_start(criterion: &Criterion) -> Option<u128> {
    match criterion {
        Criterion::Numbers(ranges) => {
            let count: u32 = ranges.iter().map(|(first, last)| last - first + 1).sum();
            ranges.first().filter(|_| count <= 256).map(|range| range.0.into())
        }
        Criterion::Addresses { prefixes, sets } => {
            let narrow = sets.is_empty() && prefixes.iter().all(|prefix| prefix.length() >= 8);
            prefixes.first().filter(|_| narrow).map(|prefix| prefix.bits())
        }
        Criterion::Anything => None,
    }
}
