//! What the engine is asked to do, and what it answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_policy::{DeviceName, Policy, Session, Time};

use super::change::Change;
use crate::state::State;
use xdpd_dataplane::SetMap;

pub const MAX_WARNINGS: usize = 50;

#[derive(Default)]
pub struct Request {
    pub changes: Vec<Change>,
    /// Who asks, for the log.
    pub caller: String,
    pub expected_revision: Option<u64>,
    /// Zero for a change that needs no confirmation.
    pub confirm_seconds: u32,
    pub dry_run: bool,
    /// Whether it comes from a limit, the guard or a source. It waits for no disk, and whoever makes it logs it.
    pub is_automatic: bool,
    /// The caller's own, which the change must not cut off.
    pub session: Option<Session>,
    /// Those that came up while the request was being prepared.
    pub warnings: Vec<String>,
    pub prebuilt: Option<Box<SetMap>>,
    /// Whether the engine has begun on it.
    pub is_begun: bool,
    /// What the last attempt at a single edit came to, which for a large one took long.
    pub proposal: Option<Box<Proposal>>,
}

/// A request that has passed every check.
#[derive(Clone)]
pub struct Proposal {
    pub receipt: Receipt,
    /// Absent if there is nothing to do.
    pub next: Option<State>,
    pub policy: Arc<Policy>,
    pub required: BTreeSet<DeviceName>,
}

impl Request {
    /// A change that xdpd makes by itself. See [`Request::is_automatic`].
    pub fn automatic(change: Change) -> Self {
        Self { changes: vec![change], is_automatic: true, ..Self::default() }
    }

    /// Whether it can be made in place, and so need not wait for its turn.
    pub fn is_single_edit(&self) -> bool {
        matches!(&self.changes[..], [change] if change.is_edit())
    }
}

#[derive(Clone, Default)]
pub struct Receipt {
    pub changed: bool,
    pub revision: u64,
    /// How many were added, removed or loaded.
    pub entries: u64,
    /// How a list differs from the one that it replaces.
    pub added: u64,
    pub removed: u64,
    pub warnings: Vec<String>,
    /// What a reload changes.
    pub differences: Vec<String>,
    /// Why addresses that were removed are members all the same.
    pub still_covered: Vec<String>,
    pub confirm_by: Option<Time>,
    /// From a dry run: why the change would cut off the caller's session.
    pub cuts_off: Option<String>,
}

impl Receipt {
    /// Drops repeated lines, and cuts long lists short.
    pub fn condense(&mut self) {
        for lines in [&mut self.warnings, &mut self.differences] {
            *lines = std::mem::take(lines).into_iter().unique().collect();
            if lines.len() > MAX_WARNINGS {
                let more = lines.drain(MAX_WARNINGS..).count();
                lines.push(format!("and {more} more"));
            }
        }
    }
}
