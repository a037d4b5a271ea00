//! Builds the table that takes one field's value to its row.

use foldhash::HashMap;
use itertools::Itertools;
use xdpd_abi::settings::FieldSettings;
use xdpd_abi::tables::{AddressRow, Field, NO_BYTE, NO_SHORT};
use xdpd_lists::{Family, Prefix};

use super::NoRoom;
use super::rows::{RowWriter, RuleBits};
use super::trie::{self, Item};
use crate::policy::criteria::Criterion;

/// `criteria` is by rule position. A field that no rule matches on gets no table.
pub fn compile(
    writer: &mut RowWriter,
    field: Field,
    criteria: &[&Criterion],
) -> Result<FieldSettings, NoRoom> {
    let indifferent = || criteria.iter().positions(|criterion| **criterion == Criterion::Anything);
    if indifferent().count() == criteria.len() {
        return Ok(FieldSettings::default());
    }
    writer.start(RuleBits::of(indifferent()));
    let table = match field {
        Field::Src | Field::Dst | Field::SrcMac | Field::DstMac => {
            return addresses(writer, criteria);
        }
        Field::Proto | Field::TcpFlags | Field::IcmpType | Field::HopLimit | Field::Fragment => {
            let rows = numbers(writer, criteria, NO_BYTE + 1)?;
            writer.push_entries(&rows)?
        }
        Field::Sport
        | Field::Dport
        | Field::RxQueue
        | Field::Length
        | Field::Vlan
        | Field::EtherType => {
            let rows = numbers(writer, criteria, NO_SHORT + 256)?;
            paged(writer, &rows)?
        }
    };
    Ok(FieldSettings { table, ..FieldSettings::default() })
}

/// The entry for each key below `keys`. Keys past every range get the row for "absent".
fn numbers(writer: &mut RowWriter, criteria: &[&Criterion], keys: u32) -> Result<Vec<u64>, NoRoom> {
    let mut edges = Vec::new();
    for (position, criterion) in criteria.iter().enumerate() {
        if let Criterion::Numbers(ranges) = criterion {
            edges.extend(
                ranges.iter().flat_map(|range| [(range.0, position), (range.1 + 1, position)]),
            );
        }
    }
    edges.sort_unstable();
    let mut rows = Vec::with_capacity(keys as usize);
    for (key, position) in edges {
        if key as usize > rows.len() {
            rows.resize(key as usize, writer.entry()?);
        }
        writer.toggle(position);
    }
    rows.resize(keys as usize, writer.entry()?);
    Ok(rows)
}

/// Stores equal pages once, so that a few ports take a few cache lines.
fn paged(writer: &mut RowWriter, rows: &[u64]) -> Result<u32, NoRoom> {
    let mut stored = HashMap::default();
    let mut pages = Vec::new();
    for page in rows.chunks(256) {
        if !stored.contains_key(page) {
            stored.insert(page, writer.push_entries(page)?);
        }
        pages.push(stored[page]);
    }
    writer.block.push(&pages)
}

/// A prefix, and the position of a rule that names it.
type Named = (Prefix, usize);

/// Tries of row numbers. Row 0 is for an address that no rule names.
fn addresses(writer: &mut RowWriter, criteria: &[&Criterion]) -> Result<FieldSettings, NoRoom> {
    let mut named: Vec<Named> = Vec::new();
    for (position, criterion) in criteria.iter().enumerate() {
        if let Criterion::Addresses { prefixes, .. } = criterion {
            named.extend(prefixes.iter().map(|&prefix| (prefix, position)));
        }
    }
    named.sort_unstable();

    let mut rows = vec![match writer.shape.words {
        1 => AddressRow { bits: writer.entry()?, word: 0, shared: 0 },
        _ => AddressRow { bits: 0, word: AddressRow::NO_WORD, shared: writer.offset()? },
    }];
    let mut numbers: HashMap<AddressRow, u32> = [(rows[0], 0)].into_iter().collect();
    let mut items = Vec::new();
    // One rule's prefixes never nest, so each is toggled on where it starts and off where it ends.
    let mut open: Vec<(&[Named], AddressRow)> = Vec::new();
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

    let mut settings = FieldSettings { table: writer.block.push(&rows)?, ..Default::default() };
    let (v4, v6) = items.split_at(items.partition_point(|it| it.prefix.family() == Family::V4));
    for (root, items) in settings.roots.iter_mut().zip([v4, v6]) {
        if !items.is_empty() {
            *root = trie::build(&mut writer.block.words, items)?;
        }
    }
    Ok(settings)
}

/// Adds one prefix's rules to the writer's row, which was `wider`. Shares what it can with that.
fn enter(writer: &mut RowWriter, wider: AddressRow, group: &[Named]) -> Result<AddressRow, NoRoom> {
    let word = group[0].1 / 64;
    let (own, others) = group.split_at(group.partition_point(|it| it.1 / 64 == word));
    let mut row = AddressRow { word: word as u32, ..wider };
    if !others.is_empty() || ![row.word, AddressRow::NO_WORD].contains(&wider.word) {
        others.iter().for_each(|&(_, position)| writer.toggle(position));
        (row.bits, row.shared) = (0, writer.offset()?);
    }
    for &(_, position) in own {
        writer.toggle(position);
        row.bits |= 1 << (position % 64);
    }
    Ok(row)
}
