//! A rule, and the checks that need nothing but the rule.

use serde::{Deserialize, Serialize};
use xdpd_abi::tables::MAX_LIMITS;

use super::action::Action;
use super::limit::{self, Limit};
use super::name::{DeviceName, Name};
use super::text::AnyOf;
use super::time::Time;
use super::values::{AddressMatch, EtherType, Mac, Proto, Span, TcpFlags};
use crate::error::{Error, Result, error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: Name,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub interfaces: AnyOf<DeviceName>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub rx_queue: AnyOf<Span<65535>>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub src_mac: AnyOf<Mac>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub dst_mac: AnyOf<Mac>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub vlan: AnyOf<Span<4095>>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub ether_type: AnyOf<EtherType>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub src: AnyOf<AddressMatch>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub dst: AnyOf<AddressMatch>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub proto: AnyOf<Proto>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub length: AnyOf<Span<65535>>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub hop_limit: AnyOf<Span<255>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fragment: Option<bool>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub sport: AnyOf<Span<65535>>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub dport: AnyOf<Span<65535>>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub tcp_flags: AnyOf<TcpFlags>,
    #[serde(default, skip_serializing_if = "AnyOf::is_absent")]
    pub icmp_type: AnyOf<Span<255>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "limit", deserialize_with = "limit::one_or_more")]
    pub limits: Vec<Limit>,
    pub action: Action,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mark: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
}

impl Rule {
    pub fn applies_to(&self, interface: &DeviceName) -> bool {
        self.interfaces.is_empty() || self.interfaces.contains(interface)
    }

    pub fn sets(&self) -> impl Iterator<Item = &Name> {
        self.src.iter().chain(self.dst.iter()).filter_map(AddressMatch::set)
    }

    /// Generic mode loses the metadata that carries the mark when a packet changes CPU.
    pub fn needs_native_mode(&self) -> bool {
        self.mark.is_some() && self.action != Action::Pass
    }

    /// Whether it keeps some of what it matches from going anywhere.
    pub fn restricts(&self) -> bool {
        self.action == Action::Drop || !self.limits.is_empty()
    }

    fn allows(&self, wanted: &[Proto]) -> bool {
        self.proto.is_empty() || self.proto.iter().any(|proto| wanted.contains(proto))
    }

    pub fn may_have_ports(&self) -> bool {
        self.allows(&[Proto::TCP, Proto::UDP, Proto::SCTP])
    }

    /// Marks an error as being about one of this rule's keys.
    pub fn blame(&self, key: &str, error: Error) -> Error {
        error.prefixed(format_args!("rule {}", self.name)).at(&["rules", &self.name, key])
    }

    /// Refuses what could never match or never work, since that is always a mistake.
    pub fn validate(&self) -> Result<()> {
        let refuse = |key, cause: &str| Err(self.blame(key, error!(Invalid, "{cause}")));
        let has_ports = !self.sport.is_empty() || !self.dport.is_empty();
        if has_ports && !self.may_have_ports() {
            return refuse(
                "proto",
                "only tcp, udp and sctp have ports; change proto, or drop them",
            );
        }
        if !self.tcp_flags.is_empty() && !self.allows(&[Proto::TCP]) {
            return refuse("tcp_flags", "tcp_flags needs proto tcp");
        }
        if !self.icmp_type.is_empty() {
            if self.proto.is_empty() || !self.allows(&[Proto::ICMP, Proto::ICMPV6]) {
                return refuse("icmp_type", "icmp_type needs proto icmp or icmpv6");
            }
            if has_ports || !self.tcp_flags.is_empty() {
                return refuse("icmp_type", "ICMP has no ports or TCP flags; use two rules");
            }
        }
        if self.ether_type.iter().any(|kind| matches!(kind.0, 0x8100 | 0x88A8)) {
            return refuse(
                "ether_type",
                "ether_type is the type after the tags; match vlan instead",
            );
        }
        if self.mark.is_some() && !matches!(self.action, Action::Pass | Action::Cpu(_)) {
            return refuse(
                "mark",
                "only a packet that reaches this host's stack has a mark; use pass or cpu:POOL",
            );
        }
        if self.limits.len() > MAX_LIMITS {
            return refuse("limit", &format!("a rule takes at most {MAX_LIMITS} limits"));
        }
        if !self.limits.is_empty() && self.action == Action::Drop {
            return refuse(
                "limit",
                "packets within a limit take the action and the rest are dropped, \
                 so this drops them all; use the action pass",
            );
        }
        self.limits.iter().try_for_each(Limit::validate).map_err(|cause| self.blame("limit", cause))
    }

    /// Prefixes that were written with host bits.
    pub fn host_bit_warnings(&self) -> impl Iterator<Item = String> {
        self.src.iter().chain(self.dst.iter()).filter_map(|address| match address {
            AddressMatch::Block(block) if block.cleared_host_bits() => {
                Some(format!("rule {}: host bits were cleared, which gives {block}", self.name))
            }
            _ => None,
        })
    }
}
