//! Single values: addresses, prefixes and ranges.

pub(crate) mod address;
pub(crate) mod block;
pub(crate) mod prefix;
