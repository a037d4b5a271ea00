//! A rule, and the checks that need nothing but the rule.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xdpd_abi::fields::{Field, Layer};
use xdpd_abi::tables::MAX_LIMITS;

use crate::action::Action;
use crate::criteria::Criterion;
use crate::error::{Error, Result, error};
use crate::limit::{self, Limit};
use crate::matches::{Match, MatchValue};
use crate::name::{DeviceName, Holder, Name};
use crate::text::AnyOf;
use crate::time::Time;
use crate::values::{AddressMatch, Proto};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: Name,
    /// It is no key of the rule: whoever keeps rules knows whose they are.
    pub holder: Holder,
    pub interfaces: AnyOf<DeviceName>,
    /// All must hold. They are in the order of [`Field::ALL`], with at most one for each field.
    pub matches: Vec<Match>,
    pub limits: Vec<Limit>,
    pub action: Action,
    pub mark: Option<u32>,
    pub expires_at: Option<Time>,
}

/// The match on the field with this number, as serde reads it.
struct MatchOn<const FIELD: usize>(Match);

impl<'de, const FIELD: usize> Deserialize<'de> for MatchOn<FIELD> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Match::read(Field::ALL[FIELD], input).map(Self)
    }
}

/// In the config file and in the store, each match is a key of the rule.
macro_rules! with_serde {
    ($($field:ident $key:ident $details:tt)+) => {
        impl<'de> Deserialize<'de> for Rule {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(deny_unknown_fields, expecting = "struct Rule")]
                struct Keys {
                    name: Name,
                    #[serde(default)]
                    interfaces: AnyOf<DeviceName>,
                    $($key: Option<MatchOn<{ Field::$field as usize }>>,)+
                    #[serde(default, deserialize_with = "limit::one_or_more")]
                    limit: Vec<Limit>,
                    action: Action,
                    mark: Option<u32>,
                    expires_at: Option<Time>,
                }
                let Keys { name, interfaces, $($key,)+ limit: limits, action, mark, expires_at } =
                    Keys::deserialize(input)?;
                let matches = [$($key.map(|it| it.0)),+].into_iter().flatten().collect();
                let holder = Holder::file().clone();
                Ok(Self { name, holder, interfaces, matches, limits, action, mark, expires_at })
            }
        }

        impl Serialize for Rule {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                #[derive(Serialize)]
                struct Keys<'a> {
                    name: &'a Name,
                    #[serde(skip_serializing_if = "AnyOf::is_absent")]
                    interfaces: &'a AnyOf<DeviceName>,
                    $(#[serde(skip_serializing_if = "Option::is_none")] $key: Option<&'a Match>,)+
                    #[serde(skip_serializing_if = "Vec::is_empty")]
                    limit: &'a Vec<Limit>,
                    action: &'a Action,
                    #[serde(skip_serializing_if = "Option::is_none")]
                    mark: &'a Option<u32>,
                    #[serde(skip_serializing_if = "Option::is_none")]
                    expires_at: &'a Option<Time>,
                }
                let Self { name, interfaces, limits: limit, action, mark, expires_at, .. } = self;
                $(let $key = self.on(Field::$field);)+
                Keys { name, interfaces, $($key,)+ limit, action, mark, expires_at }.serialize(out)
            }
        }
    };
}

xdpd_abi::match_fields!(with_serde);

impl Rule {
    #[inline]
    pub fn on(&self, field: Field) -> Option<&Match> {
        self.matches.iter().find(|it| it.field() == field)
    }

    #[inline]
    pub fn has(&self, field: Field) -> bool {
        self.on(field).is_some()
    }

    /// Its first field that is in this header.
    pub fn field_in(&self, layer: Layer) -> Option<Field> {
        self.matches.iter().map(Match::field).find(|field| field.layer() == layer)
    }

    #[inline]
    pub fn criterion(&self, field: Field) -> &Criterion {
        self.on(field).map_or(&Criterion::Anything, Match::criterion)
    }

    /// The addresses and sets that it names as the source or the destination.
    pub fn addresses(&self, field: Field) -> impl Iterator<Item = &AddressMatch> {
        self.on(field).into_iter().flat_map(Match::values).filter_map(|value| match value {
            MatchValue::Address(address) => Some(address),
            _ => None,
        })
    }

    /// The sets that it names, each with the field that does.
    pub fn sets(&self) -> impl Iterator<Item = (Field, &Name)> {
        self.matches.iter().flat_map(|it| it.criterion().sets().iter().map(|set| (it.field(), set)))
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
        wanted.iter().any(|proto| self.criterion(Field::Proto).accepts(proto.0))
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
        let has_ports = self.field_in(Layer::Ports).is_some();
        if has_ports && !self.may_have_ports() {
            return refuse(
                "proto",
                "only tcp, udp and sctp have ports; change proto, or drop them",
            );
        }
        let of_tcp = self.field_in(Layer::Tcp).map(Field::key);
        if let Some(key) = of_tcp.filter(|_| !self.allows(&[Proto::TCP])) {
            return refuse(key, &format!("{key} needs proto tcp"));
        }
        if let Some(key) = self.field_in(Layer::Icmp).map(Field::key) {
            if !self.has(Field::Proto) || !self.allows(&[Proto::ICMP, Proto::ICMPV6]) {
                return refuse(key, &format!("{key} needs proto icmp or icmpv6"));
            }
            if has_ports || of_tcp.is_some() {
                return refuse(key, "ICMP has no ports or TCP header; use two rules");
            }
        }
        let is_tag = |it: &Match| [0x8100, 0x88A8].iter().any(|&tag| it.criterion().accepts(tag));
        if self.on(Field::EtherType).is_some_and(is_tag) {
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
        self.addresses(Field::Src).chain(self.addresses(Field::Dst)).filter_map(|address| {
            match address {
                AddressMatch::Block(block) if block.cleared_host_bits() => {
                    Some(format!("rule {}: host bits were cleared, which gives {block}", self.name))
                }
                _ => None,
            }
        })
    }
}
