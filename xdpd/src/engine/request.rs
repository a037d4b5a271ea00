//! What the engine is asked to do, and what it answers.

use itertools::Itertools;
use xdpd_policy::{Session, Time};

use super::change::Change;
use crate::dataplane::SetMap;

pub const MOST_WARNINGS: usize = 50;

#[derive(Default)]
pub struct Request {
    pub changes: Vec<Change>,
    /// Who asks, for the log.
    pub caller: String,
    pub expected_revision: Option<u64>,
    /// Zero for a change that needs no confirmation.
    pub confirm_seconds: u32,
    pub dry_run: bool,
    /// The caller's own, which the change must not cut off.
    pub session: Option<Session>,
    /// Those that came up while the request was being prepared.
    pub warnings: Vec<String>,
    pub prebuilt: Option<Box<SetMap>>,
    /// Whether the engine has begun on it.
    pub is_begun: bool,
}

impl Request {
    /// Whether it can be made in place, and so need not wait for its turn.
    pub fn is_single_edit(&self) -> bool {
        matches!(&self.changes[..], [change] if change.is_edit())
    }
}

#[derive(Default)]
pub struct Receipt {
    pub changed: bool,
    pub revision: u64,
    /// How many were added, removed or loaded.
    pub entries: u64,
    pub warnings: Vec<String>,
    /// What a reload changes.
    pub differences: Vec<String>,
    /// Why addresses that were removed are members all the same.
    pub still_covered: Vec<String>,
    pub confirm_by: Option<Time>,
}

impl Receipt {
    /// Drops repeated lines, and cuts long lists short.
    pub fn condense(&mut self) {
        for lines in [&mut self.warnings, &mut self.differences] {
            *lines = std::mem::take(lines).into_iter().unique().collect();
            if lines.len() > MOST_WARNINGS {
                let more = lines.drain(MOST_WARNINGS..).count();
                lines.push(format!("and {more} more"));
            }
        }
    }
}
