//! The owners of the maps. Each file creates one group of maps, and keeps them up to date.

pub mod banks;
pub mod broadcasts;
pub mod buckets;
pub mod counters;
pub mod flows;
pub mod lease;
pub mod ledger;
pub mod reports;
pub mod sampler;
pub mod sets;
pub mod slots;
pub mod sources;
mod sources_file;
pub mod steering;

use std::sync::OnceLock;

use xdpd_policy::error::Result;

/// For maps that are made when they are first needed. After a failure, the next call tries again.
pub fn get_or_create<T>(cell: &OnceLock<T>, create: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| create().map(|new| cell.get_or_init(|| new)), Ok)
}
