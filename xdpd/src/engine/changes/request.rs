//! What the engine is asked to do, and what it answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_dataplane::SetMap;
use xdpd_policy::{DeviceName, Policy, Session, Time};

use super::change::Change;
use crate::state::State;

pub const MAX_WARNINGS: usize = 50;
/// The maximum number of `still_covered` lines in an answer.
pub const MAX_COVERS: usize = 100;

#[derive(Default)]
pub struct Request {
    pub changes: Vec<Change>,
    /// The caller's name, for the log.
    pub caller: String,
    pub expected_revision: Option<u64>,
    /// Zero for a change that needs no confirmation.
    pub confirm_seconds: u32,
    pub dry_run: bool,
    /// Set for changes by a rate limit, the guard, a feed, CrowdSec or the fleet. The engine does
    /// not log such a change, and makes it even if the disk is full.
    pub is_automatic: bool,
    /// The caller's SSH session, which the change must not cut off.
    pub session: Option<Session>,
    /// Warnings that came up while the request was being prepared.
    pub warnings: Vec<String>,
    /// The new table of sets, if the caller has already built it on its own thread.
    pub prebuilt: Option<Box<SetMap>>,
    /// Whether the engine has already made a first attempt at this request.
    pub is_begun: bool,
    /// A single edit's check result. It is kept between attempts, as checking a large edit is slow.
    pub proposal: Option<Box<Proposal>>,
}

/// A request that has passed every check.
#[derive(Clone)]
pub struct Proposal {
    pub receipt: Receipt,
    /// The state to put in force, or `None` if there is nothing to do.
    pub next: Option<State>,
    pub policy: Arc<Policy>,
    pub required: BTreeSet<DeviceName>,
}

impl Request {
    /// A change that xdpd makes by itself. See [`Request::is_automatic`].
    pub fn automatic(change: Change) -> Self {
        Self { changes: vec![change], is_automatic: true, ..Self::default() }
    }

    /// Returns whether the request can be applied in place, without waiting for a turn.
    pub fn is_single_edit(&self) -> bool {
        matches!(&self.changes[..], [change] if change.is_edit())
    }
}

#[derive(Clone, Default)]
pub struct Receipt {
    pub changed: bool,
    pub revision: u64,
    /// The number of entries that were added, removed or loaded.
    pub entries: u64,
    /// The entries that a list has gained and lost, compared with the list that it replaces.
    pub added: u64,
    pub removed: u64,
    pub warnings: Vec<String>,
    /// What a reload changes.
    pub differences: Vec<String>,
    /// Why removed addresses are still members of the set.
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
