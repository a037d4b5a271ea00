//! Writes rows: sets of rules, as the program reads them.

use foldhash::HashMap;
use xdpd_abi::tables::{CHUNK_WORDS, CHUNKS, MAX_WORDS, WideRow};

use crate::block::Block;
use crate::memory::NoRoom;

/// A bit for each rule position.
#[derive(Clone)]
pub struct RuleBits(pub [u64; MAX_WORDS]);

impl RuleBits {
    pub fn of(positions: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = Self([0; MAX_WORDS]);
        positions.into_iter().for_each(|position| bits.insert(position));
        bits
    }

    pub fn insert(&mut self, position: usize) {
        self.0[position / 64] |= 1 << (position % 64);
    }

    pub fn remove(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, fewer)| *word &= !fewer);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, more)| *word |= more);
    }
}

/// How rows look for a given number of rules. A narrow row is the first word of a wide one.
#[derive(Clone, Copy)]
pub struct Shape {
    pub words: usize,
}

impl Shape {
    pub fn row_bytes(self) -> usize {
        if self.words > 1 { size_of::<WideRow>() } else { size_of::<u64>() }
    }

    pub fn chunks(self) -> usize {
        if self.words > 1 { self.words.div_ceil(CHUNK_WORDS) } else { 0 }
    }

    pub fn words_of(self, row: &WideRow) -> &[u32] {
        &bytemuck::cast_slice(std::slice::from_ref(row))[..self.row_bytes() / 4]
    }

    /// Brings the chunks in `stale` up to date. `place` stores one and returns its offset.
    pub fn update(
        self,
        row: &mut WideRow,
        bits: &RuleBits,
        stale: [bool; CHUNKS],
        mut place: impl FnMut(&[u64]) -> Result<u32, NoRoom>,
    ) -> Result<(), NoRoom> {
        if self.words <= 1 {
            row.summary[0] = bits.0[0];
        }
        for index in (0..self.chunks()).filter(|&index| stale[index]) {
            let first = index * CHUNK_WORDS;
            let chunk = &bits.0[first..self.words.min(first + CHUNK_WORDS)];
            row.chunks[index] = place(chunk)?;
            for (word, &rules) in (first..).zip(chunk) {
                let summary = &mut row.summary[word / 64];
                *summary = *summary & !(1 << (word % 64)) | u64::from(rules != 0) << (word % 64);
            }
        }
        Ok(())
    }
}

/// Holds one row at a time. Stepping to a similar row costs only the chunks that differ.
pub struct RowWriter {
    pub block: Block,
    pub shape: Shape,
    bits: RuleBits,
    row: WideRow,
    stale: [bool; CHUNKS],
    chunks: HashMap<Box<[u64]>, u32>,
    rows: HashMap<WideRow, u32>,
}

impl RowWriter {
    pub fn new(block: Block, rules: usize) -> Self {
        Self {
            block,
            shape: Shape { words: rules.div_ceil(64) },
            bits: RuleBits::of([]),
            row: WideRow::default(),
            stale: [true; CHUNKS],
            chunks: HashMap::default(),
            rows: HashMap::default(),
        }
    }

    pub fn start(&mut self, bits: RuleBits) {
        (self.bits, self.stale) = (bits, [true; CHUNKS]);
    }

    pub fn toggle(&mut self, position: usize) {
        self.bits.0[position / 64] ^= 1 << (position % 64);
        self.stale[position / 64 / CHUNK_WORDS] = true;
    }

    /// The present row, whose chunks are then in the block.
    pub fn row(&mut self) -> Result<WideRow, NoRoom> {
        let stale = std::mem::take(&mut self.stale);
        self.shape.update(&mut self.row, &self.bits, stale, |chunk| {
            if let Some(&offset) = self.chunks.get(chunk) {
                return Ok(offset);
            }
            let offset = self.block.push(chunk)?;
            self.chunks.insert(chunk.into(), offset);
            Ok(offset)
        })?;
        Ok(self.row)
    }

    /// The offset of the present row.
    pub fn offset(&mut self) -> Result<u32, NoRoom> {
        let row = self.row()?;
        if let Some(&offset) = self.rows.get(&row) {
            return Ok(offset);
        }
        let offset = self.block.push(self.shape.words_of(&row))?;
        self.rows.insert(row, offset);
        Ok(offset)
    }

    /// The present row as a number's table holds it: itself if it is narrow, or else its offset.
    pub fn entry(&mut self) -> Result<u64, NoRoom> {
        if self.shape.words > 1 { self.offset().map(u64::from) } else { Ok(self.bits.0[0]) }
    }

    /// Entries as the program reads them.
    pub fn packed(&self, entries: &[u64]) -> Vec<u32> {
        match self.shape.words > 1 {
            true => entries.iter().map(|&offset| offset as u32).collect(),
            false => bytemuck::cast_slice(entries).to_vec(),
        }
    }

    /// Stores rows side by side with room for `spare` more, and returns the first one's offset.
    pub fn push_rows(&mut self, rows: &[WideRow], spare: usize) -> Result<u32, NoRoom> {
        let mut words: Vec<u32> =
            rows.iter().flat_map(|row| self.shape.words_of(row)).copied().collect();
        words.resize((rows.len() + spare) * self.shape.row_bytes() / 4, 0);
        self.block.push(&words)
    }
}
