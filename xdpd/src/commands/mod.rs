//! What the binary can be told to do: serve, or one of the jobs that end by themselves.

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
