//! What an operator asks for, as plain checked values. Knows nothing of Aya, files or gRPC.
//!
//! Each of these modules uses only those before it: `error`, `values`, `sets`, `rule`, `settings`,
//! `layers`, `matcher`, `analysis`.

#![forbid(unsafe_code)]

mod analysis;
pub mod error;
mod layers;
mod matcher;
mod rule;
mod sets;
mod settings;
#[cfg(test)]
mod tests;
mod values;

pub use analysis::session::{Segment, Session};
pub use analysis::shadow::Comparison;
pub use analysis::usage::{OptionsInUse, Usage};
pub use layers::policy::Policy;
pub use layers::resolve::check_known;
pub use layers::state::{FileLayer, Layers, RuntimeLayer};
pub use matcher::{FieldValue, Matchable, ParsedPacket, PlainPacket, ip_address};
pub use rule::criteria;
pub use rule::definition::{Rule, RuleOptions};
pub use rule::limit::{Limit, Over, Per};
pub use rule::matches::{Match, MatchValue};
pub use rule::print::{OptionText, OptionValue, RuleText};
pub use sets::config::{Crowdsec, Feeds, SetConfig, Share};
pub use sets::entries::{Digest, Edit, Entries, List};
pub use sets::hold::{Hold, Reason};
pub use sets::set::{Entry, Layer, MAX_SETS, Set, Sets};
pub use sets::widths::{Oversight, Widths};
pub use settings::access::{ApiConfig, Client, Role};
pub use settings::fleet::Fleet;
pub use settings::guard::{Guard, GuardMode, Network, WebhookFormat};
pub use settings::interface::{Interface, Mode};
pub use settings::network::{Networks, Protection};
pub use settings::sflow::{Collector, Sflow};
pub use settings::table::Overlay;
pub use settings::targets::{Forward, ForwardBalance, Pool, PoolBalance, Tunnels};
pub use values::action::Action;
pub use values::cpus::{Cpus, PoolCpus};
pub use values::fields::{
    AddressMatch, Addresses, EtherType, FragmentKind, Mac, Proto, Span, TcpFlags,
};
pub use values::holder::{ClientTag, Holder, HolderFilter};
pub use values::icmp::IcmpName;
pub use values::name::{DeviceName, Name};
pub use values::payload::{Pattern, Payload};
pub use values::rate::{Rate, Seconds};
pub use values::text;
pub use values::threshold::Threshold;
pub use values::time::{Time, outlasts};
pub use values::url::Url;
