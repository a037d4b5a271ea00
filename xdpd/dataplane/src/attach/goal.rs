//! What the engine asks the dataplane to put in force.

use std::collections::BTreeSet;
use std::sync::Arc;

use xdpd_host::{Host, LastRuns};
use xdpd_policy::{DeviceName, Policy, Sets};

pub struct Goal<'a> {
    pub policy: &'a Arc<Policy>,
    pub sets: &'a Sets,
    pub host: &'a Host,
    pub last_runs: &'a LastRuns,
    /// Failing to attach to one of these fails the change. Other failures only show in the status.
    pub required: &'a BTreeSet<DeviceName>,
    /// Whether a user asked for the change. If so, a feature that cannot be set up fails the
    /// change. Otherwise the problem is only reported.
    pub is_requested: bool,
    /// Whether to build a new table of sets even though the one in force has the right entries.
    pub renews_sets: bool,
}
