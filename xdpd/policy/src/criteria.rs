//! What a match accepts, in one normal form for the compiler and for comparing rules.

use xdpd_lists::{Family, Prefix};

use crate::name::Name;

/// What one field accepts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Criterion {
    /// Even a packet that lacks the field.
    #[default]
    Anything,
    /// Sorted ranges, which neither overlap nor touch.
    Numbers(Vec<(u32, u32)>),
    /// An address in one of the sets, or in one of the prefixes, which are [`aggregated`].
    Addresses { prefixes: Vec<Prefix>, sets: Vec<Name> },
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

/// The one of some aggregated prefixes that holds all of `inner`.
pub fn container(aggregated: &[Prefix], inner: Prefix) -> Option<Prefix> {
    let before = &aggregated[..aggregated.partition_point(|&prefix| prefix <= inner)];
    before.last().copied().filter(|prefix| prefix.contains(inner))
}

/// Those of some sorted prefixes that are `region` or lie inside it.
pub fn inside(sorted: &[Prefix], region: Prefix) -> &[Prefix] {
    let rest = &sorted[sorted.partition_point(|&prefix| prefix < region)..];
    &rest[..rest.partition_point(|&prefix| prefix <= region.last_host())]
}

impl Criterion {
    /// From ranges in any order.
    pub fn numbers(ranges: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1 + 1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self::Numbers(ranges)
    }

    pub fn accepts(&self, number: u32) -> bool {
        match self {
            Self::Anything => true,
            Self::Numbers(ranges) => ranges.iter().any(|it| (it.0..=it.1).contains(&number)),
            Self::Addresses { .. } => false,
        }
    }

    pub fn sets(&self) -> &[Name] {
        match self {
            Self::Addresses { sets, .. } => sets,
            _ => &[],
        }
    }

    /// Whether this accepts all that `other` does, whatever the sets may come to hold.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Anything, _) => true,
            (Self::Numbers(outer), Self::Numbers(inner)) => inner.iter().all(|&(first, last)| {
                outer
                    .get(outer.partition_point(|range| range.1 < last))
                    .is_some_and(|r| r.0 <= first)
            }),
            (Self::Addresses { prefixes, sets }, Self::Addresses { prefixes: inner, .. }) => {
                let holds = |prefix| container(prefixes, prefix).is_some();
                let holds_all = || Family::ALL.map(Prefix::everything).into_iter().all(holds);
                inner.iter().copied().all(holds)
                    && other.sets().iter().all(|set| sets.contains(set) || holds_all())
            }
            _ => false,
        }
    }

    /// Whether some value may satisfy both. A set may come to hold anything.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Numbers(these), Self::Numbers(those)) => these.iter().any(|&(first, last)| {
                those
                    .get(those.partition_point(|range| range.1 < first))
                    .is_some_and(|r| r.0 <= last)
            }),
            (Self::Addresses { prefixes: these, .. }, Self::Addresses { prefixes: those, .. }) => {
                let meets = |&prefix: &Prefix| {
                    container(those, prefix).is_some() || !inside(those, prefix).is_empty()
                };
                !self.sets().is_empty() || !other.sets().is_empty() || these.iter().any(meets)
            }
            _ => true,
        }
    }
}
