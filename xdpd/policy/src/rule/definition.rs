//! A rule.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xdpd_abi::fields::{Field, Layer};

use super::criteria::Criterion;
use super::limit;
use crate::error::{Error, Result, error};
use crate::text::AnyOf;
use crate::{
    Action, AddressMatch, DeviceName, Holder, Limit, Match, MatchValue, Name, Proto, Time,
};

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
    pub syncookies: bool,
    pub log: bool,
    /// May use its pool's reserve.
    pub priority: bool,
    pub comment: Option<String>,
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
                    #[serde(default)]
                    syncookies: bool,
                    #[serde(default)]
                    log: bool,
                    #[serde(default)]
                    priority: bool,
                    comment: Option<String>,
                    expires_at: Option<Time>,
                }
                let keys = Keys::deserialize(input)?;
                Ok(Self {
                    name: keys.name,
                    holder: Holder::file().clone(),
                    interfaces: keys.interfaces,
                    matches: [$(keys.$key.map(|it| it.0)),+].into_iter().flatten().collect(),
                    limits: keys.limit,
                    action: keys.action,
                    mark: keys.mark,
                    syncookies: keys.syncookies,
                    log: keys.log,
                    priority: keys.priority,
                    comment: keys.comment,
                    expires_at: keys.expires_at,
                })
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
                    #[serde(skip_serializing_if = "std::ops::Not::not")]
                    syncookies: bool,
                    #[serde(skip_serializing_if = "std::ops::Not::not")]
                    log: bool,
                    #[serde(skip_serializing_if = "std::ops::Not::not")]
                    priority: bool,
                    #[serde(skip_serializing_if = "Option::is_none")]
                    comment: &'a Option<String>,
                    #[serde(skip_serializing_if = "Option::is_none")]
                    expires_at: &'a Option<Time>,
                }
                let keys = Keys {
                    name: &self.name,
                    interfaces: &self.interfaces,
                    $($key: self.on(Field::$field),)+
                    limit: &self.limits,
                    action: &self.action,
                    mark: &self.mark,
                    syncookies: self.syncookies,
                    log: self.log,
                    priority: self.priority,
                    comment: &self.comment,
                    expires_at: &self.expires_at,
                };
                keys.serialize(out)
            }
        }
    };
}

xdpd_abi::match_fields!(with_serde);

impl Rule {
    /// One with no option, on every interface.
    pub fn new(name: Name, matches: Vec<Match>, action: Action) -> Self {
        Self {
            name,
            holder: Holder::operator().clone(),
            interfaces: AnyOf::default(),
            matches,
            limits: Vec::new(),
            action,
            mark: None,
            syncookies: false,
            log: false,
            priority: false,
            comment: None,
            expires_at: None,
        }
    }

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

    pub fn values(&self, field: Field) -> &[MatchValue] {
        self.on(field).map_or(&[], Match::values)
    }

    /// The sets that it names, each with the field that does.
    pub fn sets(&self) -> impl Iterator<Item = (Field, &Name)> {
        self.matches.iter().flat_map(|it| it.criterion().sets().map(|set| (it.field(), set)))
    }

    /// Generic mode loses the metadata that carries the mark when a packet changes CPU.
    pub fn needs_native_mode(&self) -> bool {
        self.mark.is_some() && self.action != Action::Pass
    }

    pub(crate) fn check_mark_in_generic_mode(&self, interface: &DeviceName) -> Result<()> {
        if !self.needs_native_mode() {
            return Ok(());
        }
        let cause = error!(
            Refused,
            "a mark does not survive {} in generic mode, which {interface} is in; \
             use the action pass, or keep the rule to native interfaces",
            self.action
        );
        Err(self.blame("mark", cause))
    }

    /// Whether it keeps some of what it matches from going anywhere.
    pub fn restricts(&self) -> bool {
        self.action.drops() || !self.limits.is_empty()
    }

    pub fn bans(&self) -> bool {
        self.limits.iter().any(|limit| limit.ban.is_some())
    }

    pub fn has_exceptions(&self) -> bool {
        self.matches.iter().any(|it| it.criterion().exceptions().is_some())
    }

    /// Whether a packet may match it in the tables, and still fail it.
    pub fn is_tested(&self) -> bool {
        self.matches.iter().any(|it| it.field().is_deferred()) || self.has_exceptions()
    }

    /// Whether its packets go on to the inspection stage.
    pub fn is_inspected(&self) -> bool {
        matches!(self.action, Action::Reject | Action::Continue)
            || self.syncookies
            || self.log
            || self.bans()
            || self.is_tested()
    }

    pub(crate) fn allows(&self, wanted: &[Proto]) -> bool {
        wanted.iter().any(|proto| self.criterion(Field::Proto).accepts(proto.0))
    }

    pub fn may_have_ports(&self) -> bool {
        self.allows(&[Proto::TCP, Proto::UDP, Proto::SCTP]) && self.field_in(Layer::Icmp).is_none()
    }

    /// Marks an error as being about one of this rule's keys.
    pub fn blame(&self, key: &str, error: Error) -> Error {
        error.prefixed(format_args!("rule {}", self.name)).at(&["rules", &self.name, key])
    }

    /// Prefixes that were written with host bits.
    pub fn host_bit_warnings(&self) -> impl Iterator<Item = String> {
        let values = self.values(Field::Src).iter().chain(self.values(Field::Dst));
        values.filter_map(|value| match value.plain() {
            MatchValue::Address(AddressMatch::Block(block)) if block.cleared_host_bits() => {
                Some(format!("rule {}: host bits were cleared, which gives {block}", self.name))
            }
            _ => None,
        })
    }
}
