//! Builds the table that maps a match field's value to its row: the rules that match the value.

use std::collections::hash_map::Entry;
use std::ops::Range;

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::fields::{Field, Lookup, NO_BYTE, NO_SHORT};
use xdpd_abi::tables::{AddressRow, AddressTable, CHUNK_RULES, OwnChunk, field_table};
use xdpd_lists::{Family, Prefix};
use xdpd_policy::criteria::Criterion;

use crate::matching::ranges;
use crate::matching::rows::{RowWriter, RuleBits};
use crate::memory::NoRoom;
use crate::trie::{self, Item};

const PAGE: u32 = 256;

/// Writes a match field's table. `criteria` is in rule position order. For an address field,
/// returns whether it wrote IPv4 ranges, and whether it wrote a trie (for IPv6 or MACs). The
/// guard's programs expect both, even if no rule has a prefix for them.
pub fn compile(
    writer: &mut RowWriter,
    field: Field,
    criteria: &[&Criterion],
    is_for_guard: bool,
) -> Result<[bool; 2], NoRoom> {
    let without_match = criteria.iter().positions(|criterion| **criterion == Criterion::Anything);
    writer.start(RuleBits::of(without_match));
    let table = match field.lookup() {
        Lookup::Address => {
            let table = addresses(writer, criteria, is_for_guard)?;
            writer.block.write(field_table(field), &[table]);
            return Ok([table.ipv4.first_step != 0, table.root.bits != 0]);
        }
        Lookup::Deferred => return Ok([false; 2]),
        Lookup::Byte => {
            let runs = runs(writer, criteria)?;
            writer.packed(&entries(&runs, 0..NO_BYTE + 1))
        }
        Lookup::Short => {
            let runs = runs(writer, criteria)?;
            pages(writer, &runs)?
        }
    };
    writer.block.write(field_table(field), &table);
    Ok([false; 2])
}

/// Consecutive field values with the same row: the exclusive end, and their table entry.
type Run = (u32, u64);

/// Splits a numeric field's values into runs. The last run also covers the value for "absent".
fn runs(writer: &mut RowWriter, criteria: &[&Criterion]) -> Result<Vec<Run>, NoRoom> {
    let mut edges = Vec::new();
    for (position, criterion) in criteria.iter().enumerate() {
        let Criterion::Numbers(ranges) = criterion else { continue };
        let keys = ranges.iter().flat_map(|&(first, last)| [first, last + 1]);
        edges.extend(keys.map(|key| (key, position)));
    }
    edges.sort_unstable();
    let mut runs: Vec<Run> = Vec::new();
    for (key, position) in edges {
        if key > runs.last().map_or(0, |run| run.0) {
            runs.push((key, writer.entry()?));
        }
        writer.toggle(position);
    }
    runs.push((u32::MAX, writer.entry()?));
    Ok(runs)
}

fn from_key(runs: &[Run], key: u32) -> &[Run] {
    &runs[runs.partition_point(|run| run.0 <= key)..]
}

fn entries(runs: &[Run], keys: Range<u32>) -> Vec<u64> {
    let mut entries = Vec::with_capacity(keys.len());
    let runs = from_key(runs, keys.start).iter();
    for &(end, entry) in runs.take_while_inclusive(|run| run.0 < keys.end) {
        entries.resize((end.min(keys.end) - keys.start) as usize, entry);
    }
    entries
}

/// Writes pages of 256 entries and returns their offsets. Equal pages are shared to save cache.
fn pages(writer: &mut RowWriter, runs: &[Run]) -> Result<Vec<u32>, NoRoom> {
    let (mut stored, mut offsets) = (HashMap::default(), Vec::<u32>::new());
    for first in (0..=NO_SHORT).step_by(PAGE as usize) {
        // Most pages lie in the same run as the page before, and can share its offset.
        if first > 0 && from_key(runs, first - PAGE)[0].0 >= first + PAGE {
            offsets.push(offsets[offsets.len() - 1]);
            continue;
        }
        let page = writer.packed(&entries(runs, first..first + PAGE));
        offsets.push(match stored.entry(page) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let offset = writer.block.push(new.key())?;
                *new.insert(offset)
            }
        });
    }
    Ok(offsets)
}

/// A prefix, and the position of a rule that names it.
type RulePrefix = (Prefix, usize);

/// Writes the table of an address field. Row 0 is for an address that no rule names.
fn addresses(
    writer: &mut RowWriter,
    criteria: &[&Criterion],
    is_for_guard: bool,
) -> Result<AddressTable, NoRoom> {
    let mut named: Vec<RulePrefix> = Vec::new();
    for (position, criterion) in criteria.iter().enumerate() {
        if let Criterion::Addresses(any, _) = criterion
            && !criterion.goes_by_sets()
        {
            named.extend(any.prefixes.iter().map(|&prefix| (prefix, position)));
        }
    }
    named.sort_unstable();

    let (summary, shared) = (writer.row()?.summary, writer.offset()?);
    let mut rows = vec![AddressRow { summary, shared, own: OwnChunk::NONE }];
    let mut numbers: HashMap<AddressRow, u32> = [(rows[0], 0)].into_iter().collect();
    let mut items = Vec::new();
    // One rule's prefixes never nest, so each is toggled on where it starts and off where it ends.
    let mut open: Vec<(&[RulePrefix], AddressRow)> = Vec::new();
    for group in named.chunk_by(|one, other| one.0 == other.0) {
        let prefix = group[0].0;
        while let Some((ended, _)) = open.pop_if(|(wider, _)| !wider[0].0.contains(prefix)) {
            ended.iter().for_each(|&(_, position)| writer.toggle(position));
        }
        let row = enter(writer, open.last().map_or(rows[0], |wider| wider.1), group)?;
        open.push((group, row));
        let value = *numbers.entry(row).or_insert_with(|| {
            rows.push(row);
            rows.len() as u32 - 1
        });
        items.push(Item { prefix, value });
    }

    let unnamed = Family::ALL.map(|family| [Item { prefix: Prefix::everything(family), value: 0 }]);
    let (mut of_families, block) = (trie::by_family(&items), &mut writer.block);
    for (own, unnamed) in of_families.iter_mut().zip(&unnamed) {
        if is_for_guard && own.is_empty() {
            *own = unnamed;
        }
    }
    let [ipv4, others] = of_families;
    let needed = others.iter().map(|item| item.value as usize).max().unwrap_or(0) + 1;
    let mut table = AddressTable { rows: block.push(&rows[..needed])?, ..Default::default() };
    if !ipv4.is_empty() {
        table.ipv4 = ranges::build(block, ipv4, &rows, is_for_guard)?;
    }
    if !others.is_empty() {
        table.root = trie::build(&mut block.words, others)?;
    }
    Ok(table)
}

/// Adds one prefix's rules to the writer's row, reusing `wider`, the enclosing row, if possible.
fn enter(
    writer: &mut RowWriter,
    wider: AddressRow,
    group: &[RulePrefix],
) -> Result<AddressRow, NoRoom> {
    let chunk = group[0].1 / CHUNK_RULES;
    let (own, others) =
        group.split_at(group.partition_point(|named| named.1 / CHUNK_RULES == chunk));
    let mut shared = wider.shared;
    if !others.is_empty() || wider.own != OwnChunk::NONE && wider.own.number() as usize != chunk {
        others.iter().for_each(|&(_, position)| writer.toggle(position));
        shared = writer.offset()?;
    }
    own.iter().for_each(|&(_, position)| writer.toggle(position));
    let row = writer.row()?;
    Ok(AddressRow { summary: row.summary, shared, own: OwnChunk::new(chunk, row.chunks[chunk]) })
}
