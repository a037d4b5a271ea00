//! Polls the feeds (lists at a URL) and the CrowdSec servers that the config's sets name.
//!
//! Each source hands the engine ordinary changes under a holder of its own. Its entries are part of
//! the stored state, so a restart does not wait for the network.

mod crowdsec;
mod download;
mod feed;
mod first_lists;
mod location;
mod pollers;
mod progress;
mod source;

pub use first_lists::fetch_for_first_start;
pub use pollers::Feeds;
