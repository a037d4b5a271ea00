//! The binary's commands: `serve`, which is the daemon, and the ones that do a job and exit.

mod check;
mod cleanup;
mod docs;
mod restore;
mod serve;

pub use check::{check, check_text};
pub use cleanup::clean_up;
pub use docs::generate_docs;
pub use restore::restore;
pub use serve::serve;
