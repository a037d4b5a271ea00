//! What an operator asks for, as plain checked values. Knows nothing of Aya, files or gRPC.

#![forbid(unsafe_code)]

mod access;
mod action;
mod cpus;
pub mod criteria;
mod entries;
pub mod error;
mod layers;
mod limit;
mod matches;
mod name;
mod policy;
mod rule;
mod session;
mod set;
mod shadow;
mod targets;
pub mod text;
mod time;
mod values;

#[cfg(test)]
mod tests;

pub use access::{ApiConfig, Client, Role};
pub use action::Action;
pub use cpus::{Cpus, PoolCpus};
pub use entries::{Digest, Edit, Entries, List};
pub use layers::{FileLayer, Layers, RuntimeLayer, check_known};
pub use limit::{Limit, Rate};
pub use matches::{Match, MatchValue};
pub use name::{DeviceName, Holder, Name};
pub use policy::{Policy, Usage};
pub use rule::Rule;
pub use session::Session;
pub use set::{Entry, Layer, MAX_SETS, Set, SetConfig, Sets};
pub use shadow::Comparison;
pub use targets::{Forward, ForwardBalance, Interface, Mode, Overlay, Pool, PoolBalance, Tunnels};
pub use time::{Time, outlasts};
pub use values::{AddressMatch, Addresses, EtherType, Mac, Proto, Span, TcpFlags};
