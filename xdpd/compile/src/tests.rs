use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use itertools::Itertools;
use proptest::prelude::*;
use xdpd_abi::fields::Field;
use xdpd_abi::ledger::BUCKETS;
use xdpd_abi::tables::{CHUNK_RULES, MAX_RULES, Membership};
use xdpd_abi::trie::{CELL_WORDS, lookup};
use xdpd_lists::{Family, Prefix};

use crate::{Pace, SetTable, assign_cpus};
use xdpd_policy::criteria::aggregated;
use xdpd_policy::{Action, Holder, Layers, List, Match, Name, Rule, SetConfig, Sets};

type Table = SetTable<Vec<AtomicU32>>;

fn build(sets: &Sets) -> Table {
    Table::build(sets, |cells| Ok((0..cells * CELL_WORDS).map(|_| AtomicU32::new(0)).collect()))
        .unwrap()
}

fn edit(table: &mut Table, sets: &Sets) -> bool {
    if table.arena.start_grace_period() {
        table.arena.reclaim();
    }
    let edits = table.edits_towards(sets, usize::MAX);
    edits.is_some_and(|edits| table.edit(sets, &edits, Pace::Quick, |_| Ok(())).is_ok())
}

/// Few enough bits vary that prefixes often nest, touch and repeat.
fn any_prefix() -> impl Strategy<Value = Prefix> {
    let lengths = prop_oneof![Just(128), 0..=128u8];
    (prop::sample::select(&Family::ALL), any::<u128>(), lengths).prop_map(
        |(family, bits, length)| {
            let length = if length == 128 { length } else { length % (family.width() + 1) };
            Prefix::from_bits(family, bits & 0x8100_2103_0000_4001_8000_0000_0010_0103, length)
        },
    )
}

/// Returns the sets that contain `address`, using the same lookup as the program.
fn found(table: &Table, address: Prefix) -> Vec<&Name> {
    let (root, high, low) = (
        table.roots[address.family() as usize],
        (address.bits() >> 64) as u64,
        address.bits() as u64,
    );
    let leaf = Membership(match address.family() {
        Family::V4 => lookup::<32>(&table.arena, root, high, 0),
        Family::V6 => lookup::<128>(&table.arena, root, high, low),
    });
    let mask = table.classes.masks[leaf.class() as usize];
    let names = table
        .classes
        .bits
        .iter()
        .filter(|(_, bit)| mask >> **bit & 1 != 0)
        .map(|(name, _)| name)
        .collect_vec();
    assert_eq!(leaf.blocked(), names.iter().any(|name| name.is_block()));
    names
}

fn expected(sets: &Sets, address: Prefix) -> Vec<&Name> {
    let lists_address = |set: &xdpd_policy::Set| {
        set.entries().any(|entry| entry.prefix.contains(address))
            && !set.exclude().iter().any(|excluded| excluded.contains(address))
    };
    let holding = sets.iter().filter(|(_, set)| {
        let is_member =
            lists_address(set) && !set.exclude_sets().iter().any(|name| lists_address(&sets[name]));
        assert_eq!(set.overlap(address, sets).is_some(), is_member);
        is_member
    });
    holding.map(|(name, _)| name).collect()
}

/// Both ends of a prefix, and their neighbours outside it.
fn edges(prefix: Prefix) -> [Prefix; 4] {
    let (first, last) = (prefix.bits(), prefix.last_bits());
    [first, last, first.wrapping_sub(1), last.wrapping_add(1)]
        .map(|bits| Prefix::from_bits(prefix.family(), bits, 128))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn the_trie_agrees_with_the_sets_through_any_edits(
        listed in prop::collection::vec(any_prefix(), 0..60),
        exclude in prop::collection::vec(any_prefix(), 0..3),
        steps in prop::collection::vec((0..6usize, any_prefix(), any::<bool>()), 1..80),
    ) {
        let names: [Name; 3] = ["block", "a", "b"].map(|name| name.parse().unwrap());
        let mut sets = Layers::default().sets;
        let set = sets.entry(names[1].clone()).or_default();
        *set.held_by_mut(Holder::operator()) = Arc::new(List::new(listed.clone())).into();
        set.config = Some(Arc::new(SetConfig { exclude: aggregated(exclude.clone()), ..SetConfig::default() }));
        let excluding = SetConfig { exclude_sets: vec![names[1].clone()], ..SetConfig::default() };
        sets.entry(names[0].clone()).or_default().config = Some(Arc::new(excluding));
        let (mut table, mut known) = (build(&sets), [listed, exclude].concat());
        for (set, prefix, is_removal) in steps {
            let holder = if set < 3 { Holder::operator().clone() } else { "jail".parse().unwrap() };
            let entries = sets.entry(names[set % 3].clone()).or_default().held_by_mut(&holder);
            let present = Family::ALL.into_iter().flat_map(|family| entries.inside(Prefix::everything(family))).collect_vec();
            match present.get(prefix.length() as usize % present.len().max(1)) {
                Some(&(victim, _)) if is_removal => entries.remove(victim),
                _ => entries.add(prefix, None),
            };
            known.push(prefix);
            prop_assert!(edit(&mut table, &sets));
            for address in known.iter().copied().flat_map(edges) {
                prop_assert_eq!(found(&table, address), expected(&sets, address), "{}", address);
            }
        }
    }
}

#[test]
fn the_deepest_nesting_stays_within_the_walk() {
    let mut sets = Layers::default().sets;
    let mut table = build(&sets);
    let nested = Family::ALL.into_iter().flat_map(|family| {
        (1..=family.width())
            .map(move |length| Prefix::from_bits(family, 1 << (128 - length), length))
    });
    for (number, prefix) in nested.clone().enumerate() {
        sets.entry(format!("s{}", number % 2).parse().unwrap())
            .or_default()
            .held_by_mut(Holder::operator())
            .add(prefix, None);
        assert!(edit(&mut table, &sets));
    }
    for table in [table, build(&sets)] {
        nested
            .clone()
            .flat_map(edges)
            .for_each(|address| assert_eq!(found(&table, address), expected(&sets, address)));
    }
}

#[test]
fn churn_reuses_its_cells() {
    let mut sets = Layers::default().sets;
    let mut table = build(&sets);
    let address = |n: u128| {
        Prefix::from_bits(
            Family::V6,
            n.wrapping_mul(0x9E37_79B9_7F4A_7C15_F39C_C060_5CED_C835),
            128,
        )
    };
    for number in 0..30_000 {
        let block = sets.get_mut(&Name::block()).unwrap().held_by_mut(Holder::operator());
        block.add(address(number + 300), None);
        block.remove(address(number));
        assert!(edit(&mut table, &sets), "out of room after {number}");
    }
}

#[test]
fn a_quick_edit_refuses_a_prefix_with_much_inside_and_changes_nothing() {
    let mut sets = Layers::default().sets;
    let host = |n: u32| Prefix::from_bits(Family::V4, u128::from(n * 997) << 96, 32);
    let list = Arc::new(List::new((0..50_000).map(host).collect()));
    sets.entry("big".parse().unwrap()).or_default().file = list.into();
    let (mut table, half) = (build(&sets), Prefix::from_bits(Family::V4, 0, 1));
    sets.get_mut(&Name::block()).unwrap().held_by_mut(Holder::operator()).add(half, None);
    assert!(!edit(&mut table, &sets));
    assert_eq!(found(&table, host(7)).len(), 1);
    assert_eq!(found(&build(&sets), host(7)).len(), 2);
}

#[test]
fn a_million_scattered_hosts_take_under_12_mib() {
    let mut random = proptest::test_runner::TestRunner::deterministic().new_rng();
    let host = |_| Prefix::from_bits(Family::V4, u128::from(random.next_u32()) << 96, 32);
    let (hosts, mut sets) = ((0..1_000_000).map(host).collect_vec(), Layers::default().sets);
    sets.entry("big".parse().unwrap()).or_default().file =
        Arc::new(List::new(hosts.clone())).into();
    let (table, listed) = (build(&sets), hosts.iter().copied().collect::<HashSet<_>>());
    assert!(table.arena.words.len() * 4 <= 12 << 20, "{} words", table.arena.words.len());
    for address in hosts.into_iter().step_by(10).flat_map(edges) {
        assert_eq!(found(&table, address).len(), usize::from(listed.contains(&address)));
    }
}

#[test]
fn rules_that_reject_a_packet_by_the_same_field_share_their_chunks() {
    const FIELDS: [Field; 4] = [Field::Sport, Field::Dport, Field::Length, Field::TcpWindow];
    const PACKET: u32 = 30_000;
    let rule = |number: usize| {
        let matches = FIELDS.map(|field| {
            let first = if field == FIELDS[number % 4] { 40_000 + number } else { number };
            Match::parse(field, &[format!("{first}-60000")]).unwrap().unwrap()
        });
        Arc::new(Rule::new(format!("r{number}").parse().unwrap(), matches.into(), Action::Drop))
    };
    let rules = (0..MAX_RULES).map(rule).collect_vec();
    let order = crate::matching::order::positions(&rules);
    assert!(order.iter().copied().sorted().eq(0..MAX_RULES));
    let may_match = |chunk: &&[usize]| {
        assert!(chunk.is_sorted());
        FIELDS
            .iter()
            .all(|&field| chunk.iter().any(|&rule| rules[rule].criterion(field).accepts(PACKET)))
    };
    assert!(order.chunks(CHUNK_RULES).filter(may_match).count() <= FIELDS.len());
}

#[test]
fn buckets_are_even_and_one_more_cpu_moves_its_share() {
    for count in [1, 2, 3, 7, 16, 63] {
        let cpus = (0..=count).map(|cpu| cpu * 3).collect_vec();
        let (before, after) = (assign_cpus(&cpus[1..]), assign_cpus(&cpus));
        let share = BUCKETS.div_ceil(cpus.len());
        assert!(after.iter().counts().values().all(|&buckets| buckets <= share));
        let moved = before.iter().zip(&after).filter(|(before, after)| before != after).count();
        assert!(moved < share + BUCKETS / 25, "{moved} buckets moved for CPU {count}");
    }
}
