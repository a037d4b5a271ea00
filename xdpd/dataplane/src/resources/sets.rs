//! The map that holds the trie of all sets.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use xdpd_abi::maps::SETS;
use xdpd_abi::trie::Root;
use xdpd_compile::SetTable;
use xdpd_policy::Sets;
use xdpd_policy::error::{Context, Result};

use crate::maps::create;
use crate::sys::mapped::MappedArray;

pub type SetMap = SetTable<MappedArray<AtomicU32>>;

pub fn build_sets(sets: &Sets) -> Result<SetMap> {
    SetTable::build(sets, |cells| {
        let map = create::mapped(SETS.with_entries(cells));
        map.context(format_args!("cannot get {} MiB for the sets", (cells >> 15) + 1))
    })
}

/// The part of a [`SetMap`] that loading a program needs: the map, and the trie's roots.
#[derive(Clone)]
pub struct SetsHandle {
    pub map: Arc<OwnedFd>,
    pub roots: [Root; 2],
}

impl SetsHandle {
    pub fn of(table: &SetMap) -> Self {
        Self { map: table.arena.words.handle().clone(), roots: table.roots }
    }

    pub fn is_of(&self, table: &SetMap) -> bool {
        Arc::ptr_eq(&self.map, table.arena.words.handle())
    }
}
