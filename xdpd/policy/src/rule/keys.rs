//! Reads and writes a rule in the config file and in the store. Each match and option is a key.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xdpd_abi::fields::Field;

use super::limit::one_or_more;
use crate::text::AnyOf;
use crate::{Action, DeviceName, Holder, Limit, Match, Name, Rule, Time};

/// Deserialises a match on the match field `Field::ALL[FIELD]`.
struct MatchOn<const FIELD: usize>(Match);

impl<'de, const FIELD: usize> Deserialize<'de> for MatchOn<FIELD> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Match::read(Field::ALL[FIELD], input).map(Self)
    }
}

fn is_unset<T: Default + PartialEq>(value: &&T) -> bool {
    **value == T::default()
}

macro_rules! impl_serde {
    (
        [$($field:ident $key:ident)+]
        $($(#[$doc:meta])+ $option:ident ($type:ty, $placeholder:literal))+
    ) => {
        impl<'de> Deserialize<'de> for Rule {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(deny_unknown_fields, expecting = "struct Rule")]
                struct Keys {
                    name: Name,
                    #[serde(default)]
                    interfaces: AnyOf<DeviceName>,
                    $($key: Option<MatchOn<{ Field::$field as usize }>>,)+
                    #[serde(default, deserialize_with = "one_or_more")]
                    limit: Vec<Limit>,
                    action: Action,
                    $(#[serde(default)] $option: $type,)+
                    expires_at: Option<Time>,
                }
                let keys = Keys::deserialize(input)?;
                Ok(Self {
                    name: keys.name,
                    holder: Holder::file().clone(),
                    interfaces: keys.interfaces,
                    matches: [$(keys.$key.map(|on| on.0)),+].into_iter().flatten().collect(),
                    limits: keys.limit,
                    action: keys.action,
                    $($option: keys.$option,)+
                    expires_at: keys.expires_at,
                })
            }
        }

        impl Serialize for Rule {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                #[derive(Serialize)]
                struct Keys<'a> {
                    name: &'a Name,
                    #[serde(skip_serializing_if = "is_unset")]
                    interfaces: &'a AnyOf<DeviceName>,
                    $(#[serde(skip_serializing_if = "Option::is_none")] $key: Option<&'a Match>,)+
                    #[serde(skip_serializing_if = "is_unset")]
                    limit: &'a Vec<Limit>,
                    action: &'a Action,
                    $(#[serde(skip_serializing_if = "is_unset")] $option: &'a $type,)+
                    #[serde(skip_serializing_if = "is_unset")]
                    expires_at: &'a Option<Time>,
                }
                let keys = Keys {
                    name: &self.name,
                    interfaces: &self.interfaces,
                    $($key: self.on(Field::$field),)+
                    limit: &self.limits,
                    action: &self.action,
                    $($option: &self.$option,)+
                    expires_at: &self.expires_at,
                };
                keys.serialize(out)
            }
        }
    };
}

/// Hands `impl_serde` the match fields, and then the options.
macro_rules! with_options {
    ($($field:ident $key:ident $details:tt)+) => {
        crate::rule_options!(impl_serde [$($field $key)+]);
    };
}

xdpd_abi::match_fields!(with_options);
