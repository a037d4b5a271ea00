//! What an operator asks for, as plain checked values. Knows nothing of BPF, files or gRPC.

mod access;
mod action;
mod cpus;
pub mod criteria;
mod entries;
mod layers;
mod limit;
mod name;
mod rule;
mod session;
mod set;
mod shadow;
mod targets;
pub mod text;
mod time;
mod values;

#[cfg(test)]
pub mod tests;

pub use access::{ApiConfig, Client, Role};
pub use action::Action;
pub use cpus::{Cpus, PoolCpus};
pub use entries::{Digest, Edit, Entries, List};
pub use layers::{FileLayer, Layers, Policy, RuntimeLayer, check_known};
pub use limit::{Limit, Rate};
pub use name::{DeviceName, Name};
pub use rule::Rule;
pub use session::Session;
pub use set::{Entry, Layer, MAX_SETS, Set, SetConfig, Sets};
pub use shadow::Comparison;
pub use targets::{Forward, ForwardBalance, Interface, Mode, Overlay, Pool, PoolBalance, Tunnels};
pub use time::{Time, outlasts};
pub use values::{AddressMatch, Addresses, EtherType, Mac, Proto, Span, TcpFlags};
