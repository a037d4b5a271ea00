//! Writes a row for each class (a combination of sets): the rules that match its addresses.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::sync::atomic::AtomicU32;

use bytemuck::Zeroable;
use xdpd_abi::fields::Field;
use xdpd_abi::tables::{Chunk, WideRow};
use xdpd_policy::Rule;
use xdpd_policy::criteria::Criterion;

use crate::matching::rows::{RowWriter, RuleBits, Shape};
use crate::memory::{NoRoom, copy_in};
use crate::sets::classes::Classes;

/// Edits to sets may add this many classes before the rules have to be compiled again.
const SPARE_CLASSES: usize = 128;

#[derive(Clone)]
pub struct ClassRows {
    /// The rows for the source and for the destination. `None` if no rule names a set there.
    sides: [Option<Side>; 2],
    /// The offset of the array of each class's set mask. Written only if a rule has exceptions.
    pub(crate) masks: Option<u32>,
    shape: Shape,
    covered: usize,
    capacity: usize,
    next_chunk: usize,
}

#[derive(Clone)]
struct Side {
    first_row: u32,
    /// Keyed by a set's bit: the rules that name the set, and the rules that name it with `!`.
    rules_by_set: BTreeMap<u32, [RuleBits; 2]>,
    /// The rules that match any address that is not in one of their `!` sets.
    match_by_default: RuleBits,
}

impl Side {
    fn write(
        writer: &mut RowWriter,
        classes: &Classes,
        field: Field,
        by_position: &[&Rule],
    ) -> Result<Option<Self>, NoRoom> {
        let (mut rules_by_set, mut match_by_default) = (BTreeMap::new(), RuleBits::NONE);
        for (position, rule) in by_position.iter().enumerate() {
            let criterion = rule.criterion(field);
            let Criterion::Addresses(any, except) = criterion else { continue };
            let negated = if criterion.goes_by_sets() { &except.sets[..] } else { &[] };
            for (name, kind) in any.sets.iter().zip(repeat(0)).chain(negated.iter().zip(repeat(1)))
            {
                let of_set = rules_by_set.entry(classes.bits[name]);
                of_set.or_insert_with(|| [RuleBits::NONE; 2])[kind].insert(position);
            }
            if !negated.is_empty() && any.is_everything() {
                match_by_default.insert(position);
            }
        }
        if rules_by_set.is_empty() {
            return Ok(None);
        }
        let (side, mut rows) = (Self { first_row: 0, rules_by_set, match_by_default }, Vec::new());
        for &mask in &classes.masks {
            writer.start(side.bits(mask));
            rows.push(*writer.row()?);
        }
        Ok(Some(Self { first_row: writer.push_rows(&rows, SPARE_CLASSES)?, ..side }))
    }

    fn bits(&self, mask: u64) -> RuleBits {
        let of_sets = || self.rules_by_set.iter().filter(|(bit, _)| mask >> **bit & 1 != 0);
        let mut bits = self.match_by_default.clone();
        of_sets().for_each(|(_, [naming, _])| bits.add(naming));
        of_sets().for_each(|(_, [_, negating])| bits.remove(negating));
        bits
    }
}

impl ClassRows {
    pub(crate) fn write(
        writer: &mut RowWriter,
        classes: &Classes,
        by_position: &[&Rule],
    ) -> Result<Self, NoRoom> {
        let sides = [
            Side::write(writer, classes, Field::Src, by_position)?,
            Side::write(writer, classes, Field::Dst, by_position)?,
        ];
        let spare_chunks = sides.iter().flatten().count() * SPARE_CLASSES * writer.shape.chunks;
        let has_exceptions = by_position.iter().any(|rule| rule.has_exceptions());
        let masks = has_exceptions.then(|| [&classes.masks[..], &[0; SPARE_CLASSES]].concat());
        Ok(Self {
            masks: masks.map(|masks| writer.block.push(&masks)).transpose()?,
            next_chunk: writer.block.reserve(spare_chunks * size_of::<Chunk>())? as usize,
            sides,
            shape: writer.shape,
            covered: classes.masks.len(),
            capacity: classes.masks.len() + SPARE_CLASSES,
        })
    }

    /// The offsets of the source's and the destination's rows. Zero where no rule names a set.
    pub(crate) fn first_rows(&self) -> [u32; 2] {
        self.sides.each_ref().map(|side| side.as_ref().map_or(0, |side| side.first_row))
    }

    pub fn have_room_for(&self, classes: &Classes) -> bool {
        self.first_rows() == [0; 2] && self.masks.is_none() || classes.masks.len() <= self.capacity
    }

    /// Writes rows for the classes added since compiling or the last call, into the spare room.
    pub fn cover(&mut self, bank: &[AtomicU32], classes: &Classes) -> Result<(), NoRoom> {
        if !self.have_room_for(classes) {
            return Err(NoRoom);
        }
        let Self { sides, masks, shape, covered, next_chunk, .. } = self;
        for (class, &mask) in classes.masks.iter().enumerate().skip(*covered) {
            if let Some(first) = *masks {
                copy_in(&bank[first as usize / 4 + class * 2..], bytemuck::cast_slice(&[mask]));
            }
            for side in sides.iter().flatten() {
                let mut row = WideRow::zeroed();
                shape.update(&mut row, &side.bits(mask), u64::MAX, |chunk| {
                    copy_in(&bank[*next_chunk / 4..], bytemuck::cast_slice(chunk));
                    *next_chunk += size_of_val(chunk);
                    Ok((*next_chunk - size_of_val(chunk)) as u32)
                })?;
                let offset = side.first_row as usize + class * shape.row_bytes();
                copy_in(&bank[offset / 4..], shape.words_of(&row));
            }
        }
        *covered = classes.masks.len();
        Ok(())
    }
}
