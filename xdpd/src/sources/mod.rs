//! Brings in entries from elsewhere: feeds, CrowdSec and the fleet.
//!
//! Each hands the engine ordinary changes under a holder of its own. What it has brought is part
//! of the stored state, so no start waits for the network.

mod crowdsec;
mod download;
mod edits;
mod feed;
mod first_lists;
mod fleet;
mod pollers;
mod progress;
mod secrets;
mod source;

pub use first_lists::fetch_for_first_start;
pub use fleet::Fleet;
pub use pollers::Pollers;
pub use secrets::{scrub, unreadable_secrets};
