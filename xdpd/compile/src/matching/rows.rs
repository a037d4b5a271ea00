//! Writes rows. A row is a set of rules, with one bit per rule, in the form that the program reads.

use bytemuck::Zeroable;
use foldhash::HashMap;
use xdpd_abi::tables::{CHUNK_RULES, CHUNK_WORDS, Chunk, MAX_WORDS, WideRow};

use crate::block::Block;
use crate::memory::NoRoom;

/// A bit for each rule position.
#[derive(Clone)]
pub struct RuleBits(pub [u64; MAX_WORDS]);

impl RuleBits {
    pub const NONE: Self = Self([0; MAX_WORDS]);

    pub fn of(positions: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = Self::NONE;
        positions.into_iter().for_each(|position| bits.insert(position));
        bits
    }

    pub fn insert(&mut self, position: usize) {
        self.0[position / 64] |= 1 << (position % 64);
    }

    fn chunk(&self, number: usize) -> &Chunk {
        &self.0.as_chunks::<CHUNK_WORDS>().0[number]
    }

    pub fn remove(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, fewer)| *word &= !fewer);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, more)| *word |= more);
    }
}

/// The layout of rows: one word (narrow) for up to 64 rules, and otherwise a [`WideRow`].
#[derive(Clone, Copy)]
pub struct Shape {
    /// The number of chunks in a wide row, or zero for narrow rows.
    pub chunks: usize,
}

impl Shape {
    pub fn is_wide(self) -> bool {
        self.chunks > 0
    }

    /// The size of one element in an array of rows.
    pub fn row_bytes(self) -> usize {
        if self.is_wide() { size_of::<WideRow>() } else { size_of::<u64>() }
    }

    /// Returns the part of `row` that the program reads. A narrow row is only the summary.
    pub fn words_of(self, row: &WideRow) -> &[u32] {
        &bytemuck::cast_slice(std::slice::from_ref(row))[..2 + self.chunks]
    }

    /// Updates the chunks whose bits are in `stale`. `place` stores a chunk and returns its offset.
    pub fn update(
        self,
        row: &mut WideRow,
        bits: &RuleBits,
        stale: u64,
        mut place: impl FnMut(&Chunk) -> Result<u32, NoRoom>,
    ) -> Result<(), NoRoom> {
        if !self.is_wide() {
            row.summary = bits.0[0];
        }
        for number in (0..self.chunks).filter(|number| stale >> number & 1 != 0) {
            let chunk = bits.chunk(number);
            row.chunks[number] = place(chunk)?;
            row.summary = row.summary & !(1 << number) | u64::from(*chunk != [0; _]) << number;
        }
        Ok(())
    }
}

/// Edits one current row and stores copies of it. Only changed chunks are stored again.
pub struct RowWriter {
    pub block: Block,
    pub shape: Shape,
    bits: RuleBits,
    row: WideRow,
    stale: u64,
    chunks: HashMap<Chunk, u32>,
    rows: HashMap<Box<[u32]>, u32>,
}

impl RowWriter {
    pub fn new(block: Block, rules: usize) -> Self {
        Self {
            block,
            shape: Shape { chunks: if rules > 64 { rules.div_ceil(CHUNK_RULES) } else { 0 } },
            bits: RuleBits::NONE,
            row: WideRow::zeroed(),
            stale: u64::MAX,
            chunks: HashMap::default(),
            rows: HashMap::default(),
        }
    }

    pub fn start(&mut self, bits: RuleBits) {
        (self.bits, self.stale) = (bits, u64::MAX);
    }

    pub fn toggle(&mut self, position: usize) {
        self.bits.0[position / 64] ^= 1 << (position % 64);
        self.stale |= 1 << (position / CHUNK_RULES);
    }

    /// Stores the current row's chunks in the block, and returns the row.
    pub fn row(&mut self) -> Result<&WideRow, NoRoom> {
        let stale = std::mem::take(&mut self.stale);
        self.shape.update(&mut self.row, &self.bits, stale, |chunk| {
            if let Some(&offset) = self.chunks.get(chunk) {
                return Ok(offset);
            }
            let offset = self.block.push(chunk)?;
            self.chunks.insert(*chunk, offset);
            Ok(offset)
        })?;
        Ok(&self.row)
    }

    /// Stores the current row, unless an equal one is stored, and returns the offset.
    pub fn offset(&mut self) -> Result<u32, NoRoom> {
        self.row()?;
        let words = self.shape.words_of(&self.row);
        if let Some(&offset) = self.rows.get(words) {
            return Ok(offset);
        }
        let offset = self.block.push(words)?;
        self.rows.insert(words.into(), offset);
        Ok(offset)
    }

    /// The current row as an entry of a numeric field's table: its bits if narrow, else its offset.
    pub fn entry(&mut self) -> Result<u64, NoRoom> {
        if self.shape.is_wide() { self.offset().map(u64::from) } else { Ok(self.bits.0[0]) }
    }

    /// Packs table entries: 32 bits for an offset, and 64 for a narrow row.
    pub fn packed(&self, entries: &[u64]) -> Vec<u32> {
        match self.shape.is_wide() {
            true => entries.iter().map(|&offset| offset as u32).collect(),
            false => bytemuck::cast_slice(entries).to_vec(),
        }
    }

    /// Stores rows side by side with room for `spare` more, and returns the first one's offset.
    pub fn push_rows(&mut self, rows: &[WideRow], spare: usize) -> Result<u32, NoRoom> {
        let first = self.block.reserve((rows.len() + spare) * self.shape.row_bytes())?;
        for (row, offset) in rows.iter().zip((first as usize..).step_by(self.shape.row_bytes())) {
            self.block.write(offset, self.shape.words_of(row));
        }
        Ok(first)
    }
}
