//! Finds out which traffic its destination does not want, or cannot cope with.
//!
//! A sample is first sorted into a [`Vector`], and a moment later gets a verdict by what the
//! host has sent back. A [`Window`] of such samples then gives [`Finding`]s.

mod findings;
mod host;
mod services;
mod vector;
mod verdict;

pub use findings::{Evidence, Finding, KEEPALIVE_TIME, Window};
pub use host::{Host, Server, StackCounts};
pub use services::{ServiceKey, ServiceRecord, Services};
pub use vector::{DNS_PORT, Vector, has_socket, is_watched};
pub use verdict::{Judged, look_up_source};
