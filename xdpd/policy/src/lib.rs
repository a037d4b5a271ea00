//! What an operator asks for, as plain checked values. Knows nothing of Aya, files or gRPC.

#![forbid(unsafe_code)]

mod access;
mod action;
mod cpus;
pub mod criteria;
mod entries;
pub mod error;
mod fleet;
mod guard;
mod hold;
mod holder;
mod icmp;
mod layers;
mod limit;
mod matcher;
mod matches;
mod name;
mod payload;
mod policy;
mod rate;
mod rule;
mod session;
mod set;
mod set_config;
mod sflow;
mod shadow;
mod sources;
mod targets;
pub mod text;
mod time;
mod url;
mod usage;
mod validation;
mod values;
mod widths;

#[cfg(test)]
mod tests;

pub use access::{ApiConfig, Client, Role};
pub use action::Action;
pub use cpus::{Cpus, PoolCpus};
pub use entries::{Digest, Edit, Entries, List};
pub use fleet::Fleet;
pub use guard::{Guard, GuardMode, WebhookFormat};
pub use hold::{Hold, Reason};
pub use holder::{ClientTag, Holder, HolderFilter};
pub use icmp::IcmpName;
pub use layers::{FileLayer, Layers, RuntimeLayer, check_known};
pub use limit::{Limit, Per, Seconds};
pub use matcher::{FieldValue, Matchable, ParsedPacket, PlainPacket, ip_address};
pub use matches::{Match, MatchValue};
pub use name::{DeviceName, Name};
pub use payload::{Pattern, Payload};
pub use policy::Policy;
pub use rate::Rate;
pub use rule::Rule;
pub use session::{Segment, Session};
pub use set::{Entry, Layer, MAX_SETS, Set, Sets};
pub use set_config::{Crowdsec, Feeds, SetConfig, Share};
pub use sflow::{Collector, Sflow};
pub use shadow::Comparison;
pub use targets::{Forward, ForwardBalance, Interface, Mode, Overlay, Pool, PoolBalance, Tunnels};
pub use time::{Time, outlasts};
pub use url::Url;
pub use usage::Usage;
pub use values::{AddressMatch, Addresses, EtherType, FragmentKind, Mac, Proto, Span, TcpFlags};
pub use widths::{Oversight, Widths};
