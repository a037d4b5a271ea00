//! The values that a rule matches, in one normal form for the compiler and for comparing rules.

use xdpd_lists::{Family, Prefix};

pub use crate::values::prefixes::{aggregated, container, inside, without};
use crate::{Name, Payload, Sets};

/// The values that a rule matches in one match field, such as `dport`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Criterion {
    /// The rule does not test the field, so even a packet without that field matches.
    #[default]
    Anything,
    /// Sorted ranges, which neither overlap nor touch.
    Numbers(Vec<(u32, u32)>),
    /// An address in the first group, unless it is also in the second.
    Addresses(Group, Group),
    /// Matches any payload in the first list (or all, if it is empty), but none in the second list.
    Payloads(Vec<Payload>, Vec<Payload>),
}

/// The union of some prefixes, which are [`aggregated`], and some named sets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Group {
    pub prefixes: Vec<Prefix>,
    pub sets: Vec<Name>,
}

impl Group {
    /// Whether `other` names every set of this group. Always false if this group has a prefix.
    fn is_within(&self, other: &Self) -> bool {
        self.prefixes.is_empty() && self.sets.iter().all(|set| other.sets.contains(set))
    }

    /// Whether one of the group's prefixes overlaps `prefix`.
    fn meets(&self, prefix: Prefix) -> bool {
        container(&self.prefixes, prefix).is_some() || !inside(&self.prefixes, prefix).is_empty()
    }

    pub fn everything() -> Self {
        Self { prefixes: Family::ALL.map(Prefix::everything).into(), sets: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.prefixes.is_empty() && self.sets.is_empty()
    }

    pub fn is_everything(&self) -> bool {
        self.prefixes == Family::ALL.map(Prefix::everything)
    }
}

fn merged(ranges: impl IntoIterator<Item = (u32, u32)>) -> Vec<(u32, u32)> {
    let mut ranges: Vec<_> = ranges.into_iter().collect();
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let touches = next.0 <= kept.1 + 1;
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
    ranges
}

/// Returns the ranges that lie between and around some [`merged`] ranges.
fn gaps(ranges: &[(u32, u32)]) -> impl Iterator<Item = (u32, u32)> {
    const BEYOND: u32 = u32::MAX / 2;
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.1 + 1));
    let ends = ranges.iter().map(|range| range.0).chain([BEYOND]);
    starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| (start, end - 1))
}

/// Whether one of the [`merged`] ranges starts at or before `start`, and ends at or after `end`.
fn has_range_over(ranges: &[(u32, u32)], start: u32, end: u32) -> bool {
    ranges.get(ranges.partition_point(|range| range.1 < end)).is_some_and(|range| range.0 <= start)
}

impl Criterion {
    /// Takes ranges in any order. They may overlap.
    pub fn numbers(ranges: impl IntoIterator<Item = (u32, u32)>) -> Self {
        Self::Numbers(merged(ranges))
    }

    pub(crate) fn numbers_except(ranges: Vec<(u32, u32)>, holes: Vec<(u32, u32)>) -> Self {
        if holes.is_empty() {
            return Self::numbers(ranges);
        }
        let refused = merged(gaps(&merged(ranges)).chain(holes));
        Self::Numbers(gaps(&refused).collect())
    }

    pub fn accepts(&self, number: u32) -> bool {
        match self {
            Self::Anything => true,
            Self::Numbers(ranges) => {
                ranges.iter().any(|range| (range.0..=range.1).contains(&number))
            }
            Self::Addresses(..) | Self::Payloads(..) => false,
        }
    }

    /// Whether an address in `prefix` matches now. False if `prefix` overlaps a negated set at all.
    pub fn may_hold(&self, prefix: Prefix, all: &Sets) -> bool {
        let Self::Addresses(any, except) = self else { return false };
        let is_in_sets = |group: &Group| {
            let mut sets = group.sets.iter().filter_map(|name| all.get(name));
            sets.any(|set| set.overlap(prefix, all).is_some())
        };
        let is_excepted = || container(&except.prefixes, prefix).is_some() || is_in_sets(except);
        (any.meets(prefix) || is_in_sets(any)) && !is_excepted()
    }

    /// Whether the `!` values exclude everything, so that nothing can match.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Anything => false,
            Self::Numbers(ranges) => ranges.is_empty(),
            Self::Addresses(any, except) => any.is_within(except),
            Self::Payloads(any, except) => {
                !any.is_empty() && any.iter().all(|payload| except.contains(payload))
            }
        }
    }

    /// Returns every set that the criterion names, with or without `!`.
    pub fn sets(&self) -> impl Iterator<Item = &Name> {
        let groups =
            if let Self::Addresses(any, except) = self { Some([any, except]) } else { None };
        groups.into_iter().flatten().flat_map(|group| &group.sets)
    }

    /// Whether the criterion has a `!@set`, and set membership alone decides if an address matches.
    pub fn goes_by_sets(&self) -> bool {
        matches!(self, Self::Addresses(any, except) if !except.sets.is_empty()
            && except.prefixes.is_empty()
            && (any.prefixes.is_empty() || any.is_everything()))
    }

    /// Returns the `!` addresses that the tables cannot express. The inspection stage tests them.
    pub fn exceptions(&self) -> Option<&Group> {
        match self {
            Self::Addresses(_, except) if !except.is_empty() && !self.goes_by_sets() => {
                Some(except)
            }
            _ => None,
        }
    }

    /// Whether every value that matches `other` also matches `self`, however the sets change.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Anything, _) => true,
            (Self::Numbers(outer), Self::Numbers(inner)) => {
                inner.iter().all(|&(first, last)| has_range_over(outer, first, last))
            }
            (Self::Addresses(outer, except), Self::Addresses(inner, _)) if except.is_empty() => {
                inner.prefixes.iter().all(|&prefix| container(&outer.prefixes, prefix).is_some())
                    && (outer.is_everything()
                        || inner.sets.iter().all(|set| outer.sets.contains(set)))
            }
            _ => self == other,
        }
    }

    /// Whether some value may match both criteria. A set is assumed to contain any address.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Numbers(these), Self::Numbers(those)) => {
                these.iter().any(|&(first, last)| has_range_over(those, last, first))
            }
            (Self::Addresses(these, not_these), Self::Addresses(those, not_those)) => {
                let has_sets = !these.sets.is_empty() || !those.sets.is_empty();
                (has_sets || these.prefixes.iter().any(|&prefix| those.meets(prefix)))
                    && !these.is_within(not_those)
                    && !those.is_within(not_these)
            }
            _ => true,
        }
    }
}
