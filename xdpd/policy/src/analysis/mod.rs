//! Questions about a merged policy that are answered without loading it.

pub mod session;
pub mod shadow;
pub mod usage;
