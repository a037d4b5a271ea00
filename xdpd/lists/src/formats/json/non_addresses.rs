//! Tracks JSON strings that are not addresses, and reports those at a path that also has addresses.

use std::collections::HashMap;

use crate::collector::{Collector, Notice};
use crate::error::Result;
use crate::values::address;
use crate::values::block::Flaw;

/// Bounds memory: in an object whose keys are addresses, every key makes new paths.
const MAX_PATHS: usize = 1024;
const MAX_PATH_BYTES: usize = 256;
/// How many strings are remembered for a path before its first address.
const MAX_WAITING: usize = 16;

struct NonAddress {
    line: u64,
    /// The error message, if the string was probably meant as an address.
    cause: Option<String>,
    /// Whether the string looks like an address, and cannot be a version number or a date.
    resembles_address: bool,
}

impl NonAddress {
    fn report(self, collector: &mut Collector) -> Result {
        match self.cause {
            Some(cause) => return collector.reject(self.line, || cause),
            None => collector.note(self.line, Notice::NotAnAddress),
        }
        Ok(())
    }
}

#[derive(Default)]
struct Path {
    has_addresses: bool,
    waiting: Vec<NonAddress>,
}

#[derive(Default)]
pub(super) struct NonAddresses(HashMap<String, Path>);

impl NonAddresses {
    fn path(&mut self, path: &str) -> Option<&mut Path> {
        if !self.0.contains_key(path) && self.0.len() < MAX_PATHS && path.len() <= MAX_PATH_BYTES {
            self.0.insert(path.to_owned(), Path::default());
        }
        self.0.get_mut(path)
    }

    pub(super) fn record_address(&mut self, path: &str, collector: &mut Collector) -> Result {
        let Some(path) = self.path(path) else { return Ok(()) };
        path.has_addresses = true;
        path.waiting.drain(..).try_for_each(|value| value.report(collector))
    }

    /// Warns about broken addresses at paths that had no valid address.
    pub(super) fn finish(self, collector: &mut Collector) {
        let waiting = self.0.into_values().flat_map(|path| path.waiting);
        let mut broken: Vec<_> = waiting.filter(|value| value.resembles_address).collect();
        broken.sort_unstable_by_key(|value| value.line);
        broken.iter().for_each(|value| collector.note(value.line, Notice::NotAnAddress));
    }

    pub(super) fn record_other(
        &mut self,
        path: &str,
        (line, text, flaw): (u64, &str, Flaw),
        collector: &mut Collector,
    ) -> Result {
        let value = || {
            let cause = address::is_mangled(text).then(|| flaw.explain(text));
            let resembles_address =
                cause.is_some() && (text.matches('.').count() > 2 || text.contains("::"));
            NonAddress { line, cause, resembles_address }
        };
        match self.path(path) {
            Some(path) if path.has_addresses => return value().report(collector),
            Some(path) if path.waiting.len() < MAX_WAITING => path.waiting.push(value()),
            _ => {}
        }
        Ok(())
    }
}
