//! The cells of a trie that packets are reading, and which of them are free.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use xdpd_abi::trie::{CELL_WORDS, Cell, Cells, Entry, Node, Path};

use crate::memory::{NoRoom, Words, copy_in};
use crate::trie::Space;

/// The first cell of a node, and how many it has.
type Run = (u32, u32);

const COOLING_BATCH: usize = 64;

pub struct Arena<W> {
    pub words: W,
    /// Cells from here on have never been used.
    untouched: u32,
    /// Where half of the spare cells have been used.
    halfway: u32,
    /// First cells, by length.
    free: HashMap<u32, Vec<u32>>,
    /// Unlinked, but a packet may still be inside.
    retired: Vec<Run>,
    /// Those that were retired before the grace period that is running now.
    cooling: Vec<Run>,
    /// Since the last commit: the nodes stored, and each published word with its old entry.
    stored: Vec<Run>,
    published: Vec<(u32, Entry)>,
    unlinked: Vec<Run>,
}

impl<W: Words> Arena<W> {
    pub fn new(words: W, contents: &[u32]) -> Self {
        copy_in(&words, contents);
        let untouched = contents.len().div_ceil(CELL_WORDS as usize) as u32;
        Self {
            halfway: untouched.midpoint((words.len() / CELL_WORDS as usize) as u32),
            words,
            untouched,
            cooling: Vec::new(),
            free: HashMap::new(),
            retired: Vec::new(),
            stored: Vec::new(),
            published: Vec::new(),
            unlinked: Vec::new(),
        }
    }

    /// Replaces one entry, and with it the whole subtree below.
    pub fn publish(&mut self, word: u32, entry: Entry) {
        let old = self.entry(word);
        if old != entry {
            self.words[word as usize].store(entry.0, Ordering::Release);
            self.published.push((word, old));
            self.unlink(old);
        }
    }

    fn unlink(&mut self, entry: Entry) {
        match entry.node() {
            Node::Leaf(_) | Node::Lone => {}
            Node::List { cell } => self.unlinked.push((cell, 1)),
            Node::Path { cell } => {
                self.unlinked.push((cell, 1));
                self.unlink(self.entry(cell * CELL_WORDS + Path::INSIDE_WORD));
            }
            Node::Branch { first_word, stride } => {
                self.unlinked.push((first_word / CELL_WORDS, (1 << stride) / CELL_WORDS));
                (first_word..first_word + (1 << stride)).for_each(|at| self.unlink(self.entry(at)));
            }
        }
    }

    /// Keeps what was published since the last commit.
    pub fn commit(&mut self) {
        self.retired.append(&mut self.unlinked);
        self.stored.clear();
        self.published.clear();
    }

    /// Takes it back. The old nodes are still whole, since nothing is reused before a commit.
    pub fn undo(&mut self) {
        for (word, old) in self.published.drain(..).rev() {
            self.words[word as usize].store(old.0, Ordering::Release);
        }
        self.retired.append(&mut self.stored);
        self.unlinked.clear();
    }

    pub fn is_half_full(&self) -> bool {
        self.untouched > self.halfway
    }

    /// Sets the retired nodes aside if they are worth a grace period, and says whether it did.
    pub fn start_cooling(&mut self) -> bool {
        let is_worth_it = self.retired.len() >= COOLING_BATCH;
        if is_worth_it {
            self.cooling.append(&mut self.retired);
        }
        is_worth_it
    }

    /// To be called once every packet that was in flight at `start_cooling` has gone.
    pub fn reclaim(&mut self) {
        for (cell, length) in self.cooling.drain(..) {
            self.free.entry(length).or_default().push(cell);
        }
    }
}

impl<W: Words> Space for Arena<W> {
    fn store(&mut self, words: &[u32]) -> Result<u32, NoRoom> {
        let length = words.len() as u32 / CELL_WORDS;
        let cell = match self.free.get_mut(&length).and_then(Vec::pop) {
            Some(cell) => cell,
            None if ((self.untouched + length) * CELL_WORDS) as usize <= self.words.len() => {
                self.untouched += length;
                self.untouched - length
            }
            None => return Err(NoRoom),
        };
        copy_in(&self.words[(cell * CELL_WORDS) as usize..], words);
        self.stored.push((cell, length));
        Ok(cell)
    }
}

impl<W: Words> Cells for Arena<W> {
    fn entry(&self, word: u32) -> Entry {
        Entry(self.words[word as usize].load(Ordering::Acquire))
    }

    fn path(&self, cell: u32) -> Option<Path> {
        let words: Cell = std::array::from_fn(|at| self.entry(cell * CELL_WORDS + at as u32).0);
        Some(bytemuck::cast(words))
    }

    fn words(&self, cell: u32) -> Option<impl Fn(u64) -> u32> {
        Some(move |at| self.entry(cell * CELL_WORDS + at as u32).0)
    }
}
