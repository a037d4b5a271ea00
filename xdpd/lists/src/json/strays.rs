//! Strings that are not addresses. They mean nothing, unless addresses turn up at the same path.

use std::collections::HashMap;

use crate::address;
use crate::block::Flaw;
use crate::collector::{Collector, Notice};
use crate::error::Error;

/// Where addresses are keys, each of them makes new paths.
const MAX_PATHS: usize = 1024;
const MAX_PATH_BYTES: usize = 256;
/// Of those that come before the first address.
const MAX_WAITING: usize = 16;

struct Stray {
    line: u64,
    /// Present if it was probably meant as an address.
    cause: Option<String>,
    /// Whether it is too like an address to be a version or a date.
    is_striking: bool,
}

impl Stray {
    fn report(self, collector: &mut Collector) -> Result<(), Error> {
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
    waiting: Vec<Stray>,
}

#[derive(Default)]
pub(super) struct Strays(HashMap<String, Path>);

impl Strays {
    fn path(&mut self, path: &str) -> Option<&mut Path> {
        if !self.0.contains_key(path) && self.0.len() < MAX_PATHS && path.len() <= MAX_PATH_BYTES {
            self.0.insert(path.to_owned(), Path::default());
        }
        self.0.get_mut(path)
    }

    pub(super) fn address(&mut self, path: &str, collector: &mut Collector) -> Result<(), Error> {
        let Some(path) = self.path(path) else { return Ok(()) };
        path.has_addresses = true;
        path.waiting.drain(..).try_for_each(|stray| stray.report(collector))
    }

    /// A mangled address may have had its array to itself.
    pub(super) fn finish(self, collector: &mut Collector) {
        let left = self.0.into_values().flat_map(|path| path.waiting).filter(|it| it.is_striking);
        let mut lines: Vec<u64> = left.map(|stray| stray.line).collect();
        lines.sort_unstable();
        lines.into_iter().for_each(|line| collector.note(line, Notice::NotAnAddress));
    }

    pub(super) fn other(
        &mut self,
        path: &str,
        (line, text, flaw): (u64, &str, Flaw),
        collector: &mut Collector,
    ) -> Result<(), Error> {
        let stray = || {
            let cause = address::is_mangled(text).then(|| flaw.explain(text));
            let is_striking =
                cause.is_some() && (text.matches('.').count() > 2 || text.contains("::"));
            Stray { line, cause, is_striking }
        };
        match self.path(path) {
            Some(path) if path.has_addresses => return stray().report(collector),
            Some(path) if path.waiting.len() < MAX_WAITING => path.waiting.push(stray()),
            _ => {}
        }
        Ok(())
    }
}
