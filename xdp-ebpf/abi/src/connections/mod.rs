//! What the programs remember about connections, for `state` and for SYN cookies.

pub mod flows;
pub mod return_paths;
