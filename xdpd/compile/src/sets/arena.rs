//! Allocates the cells of a trie that packets are reading, and reuses them after a grace period.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use xdpd_abi::trie::{CELL_WORDS, Cell, Cells, Entry, Node, Path};

use crate::memory::{NoRoom, Words, copy_in};
use crate::trie::CellStore;

/// The first cell of a node, and how many it has.
type Run = (u32, u32);

const MIN_RECLAIM_BATCH: usize = 64;

pub struct Arena<W> {
    pub words: W,
    /// Cells from here on have never been used.
    first_unused: u32,
    /// The value of `first_unused` at which half of the spare cells have been used.
    halfway: u32,
    /// The first cell of each free run, by the run's length.
    free: HashMap<u32, Vec<u32>>,
    /// Nodes that are no longer in the trie, but that a packet may still be reading.
    retired: Vec<Run>,
    /// Nodes that were retired before the current grace period began. They are free when it ends.
    in_grace_period: Vec<Run>,
    /// Since the last commit: new nodes, overwritten words with their old entries, removed nodes.
    stored: Vec<Run>,
    published: Vec<(u32, Entry)>,
    unlinked: Vec<Run>,
}

impl<W: Words> Arena<W> {
    pub fn new(words: W, contents: &[u32]) -> Self {
        copy_in(&words, contents);
        let first_unused = contents.len().div_ceil(CELL_WORDS as usize) as u32;
        Self {
            halfway: first_unused.midpoint((words.len() / CELL_WORDS as usize) as u32),
            words,
            first_unused,
            in_grace_period: Vec::new(),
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
                (first_word..first_word + (1 << stride))
                    .for_each(|index| self.unlink(self.entry(index)));
            }
        }
    }

    /// Keeps what was published since the last commit.
    pub fn commit(&mut self) {
        self.retired.append(&mut self.unlinked);
        self.stored.clear();
        self.published.clear();
    }

    /// Reverts to the last commit. The old nodes are intact, since none is reused before a commit.
    pub fn undo(&mut self) {
        for (word, old) in self.published.drain(..).rev() {
            self.words[word as usize].store(old.0, Ordering::Release);
        }
        self.retired.append(&mut self.stored);
        self.unlinked.clear();
    }

    pub fn is_half_full(&self) -> bool {
        self.first_unused > self.halfway
    }

    /// If enough nodes are retired, marks them for `reclaim` and returns true.
    pub fn start_grace_period(&mut self) -> bool {
        let is_worth_it = self.retired.len() >= MIN_RECLAIM_BATCH;
        if is_worth_it {
            self.in_grace_period.append(&mut self.retired);
        }
        is_worth_it
    }

    /// Frees the marked nodes. Call it when the grace period has ended, so no packet reads them.
    pub fn reclaim(&mut self) {
        for (cell, length) in self.in_grace_period.drain(..) {
            self.free.entry(length).or_default().push(cell);
        }
    }
}

impl<W: Words> CellStore for Arena<W> {
    fn store(&mut self, words: &[u32]) -> Result<u32, NoRoom> {
        let length = words.len() as u32 / CELL_WORDS;
        let cell = match self.free.get_mut(&length).and_then(Vec::pop) {
            Some(cell) => cell,
            None if ((self.first_unused + length) * CELL_WORDS) as usize <= self.words.len() => {
                self.first_unused += length;
                self.first_unused - length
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
        let words: Cell =
            std::array::from_fn(|index| self.entry(cell * CELL_WORDS + index as u32).0);
        Some(bytemuck::cast(words))
    }

    fn words(&self, cell: u32) -> Option<impl Fn(u64) -> u32> {
        Some(move |index| self.entry(cell * CELL_WORDS + index as u32).0)
    }
}
