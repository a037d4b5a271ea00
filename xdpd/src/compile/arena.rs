//! The cells of a trie that packets are reading, and which of them are free.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use xdpd_abi::trie::{CELL_WORDS, Cell, Cells, Entry, Node, Path};

use super::trie::Space;
use super::{NoRoom, Words, copy_in};

/// The first cell of a node, and how many it has.
type Run = (u32, u32);

pub struct Arena<W> {
    pub words: W,
    /// Cells from here on have never been used.
    untouched: u32,
    /// First cells, by length.
    free: HashMap<u32, Vec<u32>>,
    /// Unlinked, but a packet may still be inside.
    retired: Vec<Run>,
    /// Since the last commit: the nodes stored, and each published word with its old entry.
    stored: Vec<Run>,
    published: Vec<(u32, Entry)>,
    unlinked: Vec<Run>,
}

impl<W: Words> Arena<W> {
    pub fn new(words: W, contents: &[u32]) -> Self {
        copy_in(&words, contents);
        Self {
            words,
            untouched: contents.len().div_ceil(CELL_WORDS as usize) as u32,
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

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// To be called once every packet that could see a retired node has gone.
    pub fn reclaim(&mut self) {
        for (cell, length) in self.retired.drain(..) {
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
}
