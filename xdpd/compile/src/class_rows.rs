//! The rows that say which rules a combination of sets satisfies.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;

use itertools::Itertools;
use xdpd_abi::fields::Field;
use xdpd_abi::tables::{CHUNKS, WideRow};
use xdpd_policy::Rule;

use crate::classes::Classes;
use crate::memory::{NoRoom, copy_in};
use crate::rows::{RowWriter, RuleBits, Shape};

/// Combinations of sets that edits may bring about before the rules have to be compiled again.
const SPARE_CLASSES: usize = 128;

#[derive(Clone)]
pub struct ClassRows {
    /// For the source and the destination, if a rule names a set there.
    sides: [Option<Side>; 2],
    shape: Shape,
    covered: usize,
    capacity: usize,
    next_chunk: usize,
}

#[derive(Clone)]
struct Side {
    first_row: u32,
    /// The rules that name each set, by its bit.
    naming: BTreeMap<u32, RuleBits>,
}

impl Side {
    fn write(
        writer: &mut RowWriter,
        classes: &Classes,
        field: Field,
        by_position: &[&Rule],
    ) -> Result<Option<Self>, NoRoom> {
        let uses = by_position.iter().enumerate().flat_map(|(position, rule)| {
            rule.criterion(field).sets().iter().map(move |name| (classes.bits[name], position))
        });
        let naming = uses.into_group_map().into_iter().map(|(bit, it)| (bit, RuleBits::of(it)));
        let mut side = Self { first_row: 0, naming: naming.collect() };
        if side.naming.is_empty() {
            return Ok(None);
        }
        let mut rows = Vec::new();
        for &mask in &classes.masks {
            writer.start(side.bits(mask));
            rows.push(writer.row()?);
        }
        side.first_row = writer.push_rows(&rows, SPARE_CLASSES)?;
        Ok(Some(side))
    }

    fn bits(&self, mask: u64) -> RuleBits {
        let mut bits = RuleBits::of([]);
        self.naming.iter().filter(|(bit, _)| mask >> **bit & 1 != 0).for_each(|it| bits.add(it.1));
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
        let spare_words = if writer.shape.chunks() > 0 { writer.shape.words } else { 0 };
        let spare_bytes = sides.iter().flatten().count() * SPARE_CLASSES * spare_words * 8;
        Ok(Self {
            next_chunk: writer.block.reserve(spare_bytes)? as usize,
            sides,
            shape: writer.shape,
            covered: classes.masks.len(),
            capacity: classes.masks.len() + SPARE_CLASSES,
        })
    }

    /// Zero for a side on which no rule names a set.
    pub(crate) fn first_rows(&self) -> [u32; 2] {
        self.sides.each_ref().map(|side| side.as_ref().map_or(0, |side| side.first_row))
    }

    pub fn have_room_for(&self, classes: &Classes) -> bool {
        self.first_rows() == [0; 2] || classes.masks.len() <= self.capacity
    }

    /// Writes the rows of the classes that have appeared since, in the room kept for them.
    pub fn cover(&mut self, bank: &[AtomicU32], classes: &Classes) -> Result<(), NoRoom> {
        if !self.have_room_for(classes) {
            return Err(NoRoom);
        }
        let Self { sides, shape, covered, next_chunk, .. } = self;
        for (class, &mask) in classes.masks.iter().enumerate().skip(*covered) {
            for side in sides.iter().flatten() {
                let mut row = WideRow::default();
                shape.update(&mut row, &side.bits(mask), [true; CHUNKS], |chunk| {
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
