//! What the engine can be asked to change, and how a change is drafted and checked. Nothing here
//! touches the kernel or the disk.

mod change;
mod draft;
mod draft_sets;
pub mod lockout;
pub mod presence;
mod recent_edits;
mod request;
pub mod review;

pub use change::{Change, short_list};
pub use draft::Draft;
pub use recent_edits::RecentEdits;
pub use request::{MAX_COVERS, MAX_WARNINGS, Proposal, Receipt, Request};
