//! Says which kernel map each of the programs' map names refers to, for one load.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use xdpd_abi::maps::{Home, Spec};

pub enum Bound {
    Map(io::Result<OwnedFd>),
    /// An empty map of one entry, which no other load shares.
    Placeholder,
}

/// The loader itself finds the ledger's maps and creates the scratch maps. Any other map without an
/// entry here is unbound, and the verifier refuses a program that uses it.
#[derive(Default)]
pub struct Bindings(BTreeMap<&'static str, Bound>);

impl Bindings {
    pub fn bind<V>(&mut self, spec: Spec<V>, map: impl AsFd) {
        self.0.insert(spec.name, Bound::Map(map.as_fd().try_clone_to_owned()));
    }

    /// Binds an empty throwaway map, so that lookups find nothing and writes reach nobody.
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
