//! Finds out which traffic its destination does not want, or cannot cope with.
//!
//! A sample is first sorted into a [`Vector`], and a moment later gets a verdict by what the
//! host has sent back. A [`Window`] of such samples then gives [`Finding`]s.

mod elsewhere;
mod findings;
mod host;
mod paths;
mod quiet_ports;
mod record;
mod services;
mod vector;
mod verdict;
mod window;

pub use host::{Host, Server, StackCounts};
pub use paths::{AnswerPath, subnet_and_block};
pub use record::{ServiceKey, ServiceRecord};
pub use services::Services;
pub use vector::{DNS_PORT, Vector, has_socket, is_watched};
pub use verdict::{Judged, look_up_source};
pub use window::{Evidence, Finding, KEEPALIVE_TIME, MIN_SAMPLES, Window};
