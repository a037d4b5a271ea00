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
    /// Failing to attach one of these is an error. For any other it is a problem to report.
    pub required: &'a BTreeSet<DeviceName>,
    /// Whether someone asked for it, and so would rather have an error than a feature missing.
    pub is_requested: bool,
    /// Whether the sets get a new table, even though the present one has their entries.
    pub renews_sets: bool,
}
