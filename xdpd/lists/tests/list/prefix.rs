use proptest::prelude::*;
use xdpd_lists::{Block, Family};

use super::*;

fn families() -> impl Strategy<Value = Family> {
    prop::sample::select(&Family::ALL[..])
}

/// Few distinct values at both ends of the space, so that prefixes often nest and touch.
fn bits() -> impl Strategy<Value = u128> {
    prop_oneof![any::<u128>(), (0..4u128).prop_map(|n| n << 96), (0..4u128).prop_map(|n| !n)]
}

fn prefixes() -> impl Strategy<Value = Prefix> {
    (families(), bits(), 0..=128u8).prop_map(|(f, bits, length)| Prefix::from_bits(f, bits, length))
}

#[test]
fn sorting_puts_a_prefix_before_its_contents() {
    let mut list = Vec::new();
    let text = "::/0\n11.0.0.0\n10.0.0.1\n10.0.0.0/24\n10.0.0.0/8";
    xdpd_lists::read(text.as_bytes(), &Options::default(), &mut list).unwrap();
    list.sort();
    assert_eq!(joined(list.into_iter()), "10.0.0.0/8 10.0.0.0/24 10.0.0.1 11.0.0.0 ::/0");
}

#[test]
fn edges() {
    assert_eq!(size_of::<Prefix>(), 18);
    assert_eq!(joined(Prefix::covering(Family::V6, 0, u128::MAX)), "::/0");
    assert_eq!(Prefix::covering(Family::V6, 1, u128::MAX - 1).count(), 254);
    assert_eq!(Prefix::covering(Family::V6, 2, 1).count(), 0);
    assert_eq!(Prefix::unpack(&mut &[33, 0, 0, 0, 0][..]), None);
    assert_eq!(Prefix::unpack(&mut &[8, 10, 0, 0][..]), None);
}

proptest! {
    #[test]
    fn text_and_packed_forms_round_trip(prefix in prefixes()) {
        prop_assert_eq!(entries(format!("{prefix}\n")), prefix.to_string());
        prop_assert_eq!(prefix.to_string().parse(), Ok(Block::from(prefix)));
        let mut packed = Vec::new();
        prefix.pack(&mut packed);
        let mut rest = &packed[..];
        prop_assert_eq!((Prefix::unpack(&mut rest), rest.len()), (Some(prefix), 0));
    }

    #[test]
    fn containment_agrees_with_intervals(a in prefixes(), b in prefixes()) {
        let same = a.family() == b.family();
        let inside = a.bits() <= b.bits() && b.last_bits() <= a.last_bits();
        let meets = a.bits() <= b.last_bits() && b.bits() <= a.last_bits();
        prop_assert_eq!((a.contains(b), a.overlaps(b)), (same && inside, same && meets));
        prop_assert!(a.widened(b.length()).contains(a) && a.contains(a.last_host()));
    }

    #[test]
    fn a_covering_is_exact_and_minimal(family in families(), a in bits(), b in bits()) {
        let [first, last] = [a.min(b), a.max(b)].map(|bits| Prefix::from_bits(family, bits, 128));
        let cover: Vec<_> = Prefix::covering(family, first.bits(), last.bits()).collect();
        prop_assert_eq!(cover[0].bits(), first.bits());
        prop_assert_eq!(cover[cover.len() - 1].last_host(), last);
        for pair in cover.windows(2) {
            prop_assert_eq!(pair[0].last_bits() + 1, pair[1].bits());
            let parent = |prefix: Prefix| prefix.widened(prefix.length() - 1);
            prop_assert_ne!(parent(pair[0]), parent(pair[1]));
        }
    }
}
