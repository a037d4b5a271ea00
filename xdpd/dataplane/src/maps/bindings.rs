//! Collects the maps that one load of the programs gets.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use xdpd_abi::maps::{Home, Spec};

pub enum Bound {
    Map(io::Result<OwnedFd>),
    /// An empty map of one entry, which only this load has.
    Placeholder,
}

/// The ledger's maps and the scratch maps need no entry here. Any other map that has none is unbound,
/// and the loader refuses a program that uses it.
#[derive(Default)]
pub struct Bindings(BTreeMap<&'static str, Bound>);

impl Bindings {
    pub fn bind<V>(&mut self, spec: Spec<V>, map: impl AsFd) {
        self.0.insert(spec.name, Bound::Map(map.as_fd().try_clone_to_owned()));
    }

    /// For a program that is meant to find nothing in a map, or to leave no trace in it.
    pub fn use_placeholder<V>(&mut self, spec: Spec<V>) {
        self.0.insert(spec.name, Bound::Placeholder);
    }

    pub fn get(&self, spec: &Spec<()>) -> Option<&Bound> {
        self.0.get(spec.name)
    }

    pub fn is_unbound(&self, spec: &Spec<()>) -> bool {
        !matches!(spec.home, Home::Ledger(_) | Home::Scratch) && self.get(spec).is_none()
    }
}
