//! Set operations on sorted lists of prefixes.

use xdpd_lists::Prefix;

/// Returns `prefixes` with `holes` cut out. Both lists must be [`aggregated`].
pub fn without(prefixes: &[Prefix], holes: &[Prefix]) -> Vec<Prefix> {
    let mut left = Vec::new();
    for &prefix in prefixes.iter().filter(|&&outer| container(holes, outer).is_none()) {
        let mut next = Some(prefix.bits());
        for hole in inside(holes, prefix) {
            if let Some(first) = next.filter(|&first| first < hole.bits()) {
                left.extend(Prefix::covering(prefix.family(), first, hole.bits() - 1));
            }
            next = hole.last_bits().checked_add(1);
        }
        let rest = next.map(|first| Prefix::covering(prefix.family(), first, prefix.last_bits()));
        left.extend(rest.into_iter().flatten());
    }
    left
}

/// The fewest prefixes that cover the same addresses, sorted.
pub fn aggregated(mut prefixes: Vec<Prefix>) -> Vec<Prefix> {
    prefixes.sort_unstable();
    let mut kept: Vec<Prefix> = Vec::new();
    for mut prefix in prefixes {
        if kept.last().is_some_and(|last| last.contains(prefix)) {
            continue;
        }
        while let Some(&sibling) = kept.last() {
            let parent = prefix.widened(prefix.length().saturating_sub(1));
            if sibling.length() != prefix.length() || !parent.contains(sibling) {
                break;
            }
            kept.pop();
            prefix = parent;
        }
        kept.push(prefix);
    }
    kept
}

/// Returns the prefix in an [`aggregated`] list that contains all of `inner`.
pub fn container(aggregated: &[Prefix], inner: Prefix) -> Option<Prefix> {
    let before = &aggregated[..aggregated.partition_point(|&prefix| prefix <= inner)];
    before.last().copied().filter(|prefix| prefix.contains(inner))
}

/// Returns the part of a sorted list that equals `region` or lies inside it.
pub fn inside(sorted: &[Prefix], region: Prefix) -> &[Prefix] {
    let rest = &sorted[sorted.partition_point(|&prefix| prefix < region)..];
    &rest[..rest.partition_point(|&prefix| prefix <= region.last_host())]
}
