//! Address prefixes, and the reader for the lists that xdpd and xdpctl load.

mod prefix;

pub use prefix::{Family, Prefix};
