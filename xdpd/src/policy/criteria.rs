//! A rule's fields in one normal form, for the compiler and for comparing rules.

use xdpd_abi::tables::{FIELDS, Field};
use xdpd_lists::{Family, Prefix};

use super::name::Name;
use super::rule::Rule;
use super::text::AnyOf;
use super::values::{AddressMatch, Mac, Span};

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

/// Indexed by [`Field`].
pub type Criteria = [Criterion; FIELDS];

pub fn criteria(rule: &Rule) -> Criteria {
    let mut all = Criteria::default();
    let mut put = |field: Field, criterion| all[field as usize] = criterion;
    let flags = (0..=u8::MAX).filter(|&flags| rule.tcp_flags.iter().any(|way| way.accepts(flags)));
    put(Field::Proto, values(rule.proto.iter().map(|proto| proto.0)));
    put(Field::Sport, spans(&rule.sport));
    put(Field::Dport, spans(&rule.dport));
    put(Field::Src, addresses(&rule.src));
    put(Field::Dst, addresses(&rule.dst));
    put(Field::RxQueue, spans(&rule.rx_queue));
    put(Field::TcpFlags, values(flags.map(u32::from)));
    put(Field::IcmpType, spans(&rule.icmp_type));
    put(Field::Length, spans(&rule.length));
    put(Field::HopLimit, spans(&rule.hop_limit));
    put(Field::Fragment, values(rule.fragment.map(u32::from)));
    put(Field::Vlan, spans(&rule.vlan));
    put(Field::EtherType, values(rule.ether_type.iter().map(|kind| kind.0)));
    put(Field::SrcMac, macs(&rule.src_mac));
    put(Field::DstMac, macs(&rule.dst_mac));
    all
}

fn values(values: impl IntoIterator<Item = u32>) -> Criterion {
    numbers(values.into_iter().map(|value| (value, value)).collect())
}

fn spans<const MAX: u32>(spans: &AnyOf<Span<MAX>>) -> Criterion {
    numbers(spans.iter().map(|span| span.range().into_inner()).collect())
}

fn numbers(mut ranges: Vec<(u32, u32)>) -> Criterion {
    if ranges.is_empty() {
        return Criterion::Anything;
    }
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let touches = next.0 <= kept.1 + 1;
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
    Criterion::Numbers(ranges)
}

fn addresses(matches: &AnyOf<AddressMatch>) -> Criterion {
    if matches.is_empty() {
        return Criterion::Anything;
    }
    let (mut prefixes, mut sets) = (Vec::new(), Vec::new());
    for address in matches.iter() {
        match address {
            AddressMatch::Block(block) => prefixes.extend(block.prefixes()),
            AddressMatch::Set(name) => sets.push(name.clone()),
        }
    }
    Criterion::Addresses { prefixes: aggregated(prefixes), sets }
}

fn macs(macs: &AnyOf<Mac>) -> Criterion {
    if macs.is_empty() {
        return Criterion::Anything;
    }
    let prefixes = aggregated(macs.iter().map(|mac| mac.as_prefix()).collect());
    Criterion::Addresses { prefixes, sets: Vec::new() }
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
