//! Converts the API's rules and settings to the policy's types, using `xdpd_policy`'s macro tables.

use std::str::FromStr;

use xdpd_abi::fields::Field;
use xdpd_policy::error::{Result, error};
use xdpd_policy::text::{AnyOf, Value};
use xdpd_policy::{Action, Holder, Limit, Match, Rule, Time};
use xdpd_proto::v1;

use super::values::{optional, parse};

/// A policy value that can be parsed from the type `T` in a request.
pub trait FromApi<T>: Sized {
    /// `key` names the value in an error.
    fn from_api(key: &str, given: T) -> Result<Self>;
}

impl<T: FromStr<Err = String>> FromApi<Option<String>> for Option<T> {
    fn from_api(key: &str, text: Option<String>) -> Result<Self> {
        optional(key, &text)
    }
}

/// An empty list means that the setting is left out.
impl<T: Value> FromApi<Vec<String>> for Option<AnyOf<T>> {
    fn from_api(key: &str, texts: Vec<String>) -> Result<Self> {
        let parsed = (!texts.is_empty()).then(|| AnyOf::parse(&texts)).transpose();
        parsed.map_err(|cause| error!(Invalid, "{key}: {cause}"))
    }
}

impl<T: Value + Clone> FromApi<Vec<String>> for Option<Vec<T>> {
    fn from_api(key: &str, texts: Vec<String>) -> Result<Self> {
        Ok(Option::<AnyOf<T>>::from_api(key, texts)?.map(|values| values.to_vec()))
    }
}

impl FromApi<Option<bool>> for Option<bool> {
    fn from_api(_: &str, given: Self) -> Result<Self> {
        Ok(given)
    }
}

impl FromApi<Option<u32>> for Option<u32> {
    fn from_api(_: &str, given: Self) -> Result<Self> {
        Ok(given)
    }
}

macro_rules! settings_from_api {
    ($name:ident, $message:ident; $($(#[$doc:meta])+ $key:ident ($($details:tt)+) $(file_only $skip:tt)*)+) => {
        impl FromApi<Option<v1::$message>> for xdpd_policy::$name {
            fn from_api(_: &str, given: Option<v1::$message>) -> Result<Self> {
                let v1::$message { $($key),+ } = given.unwrap_or_default();
                let mut settings = Self::default();
                $(settings.$key = FromApi::from_api(stringify!($key), $key)?;)+
                Ok(settings)
            }
        }
    };
}

xdpd_policy::interface_settings!(settings_from_api);
xdpd_policy::pool_settings!(settings_from_api);
xdpd_policy::forward_settings!(settings_from_api);
xdpd_policy::guard_settings!(settings_from_api);
xdpd_policy::network_settings!(settings_from_api);

macro_rules! rule_from_api {
    ($($(#[$doc:meta])+ $key:ident $details:tt)+) => {
        pub fn rule(given: v1::Rule, expires_at: Option<Time>) -> Result<Rule> {
            let rule = Rule {
                name: parse("name", &given.name)?,
                action: parse("action", &given.action)?,
                interfaces: AnyOf::parse(&given.interfaces)
                    .map_err(|cause| error!(Invalid, "interfaces: {cause}"))?,
                holder: Holder::operator().clone(),
                matches: matches(&given)?,
                limits: given.limits.into_iter().map(limit).collect::<Result<_>>()?,
                $($key: given.$key,)+
                expires_at,
            };
            rule.validate().map(|()| rule)
        }
    };
}

xdpd_policy::rule_options!(rule_from_api);

fn limit(v1::Limit { rate, burst, per, prefix4, prefix6, ban, over }: v1::Limit) -> Result<Limit> {
    let (rate, per, ban) = (parse("rate", &rate)?, optional("per", &per)?, optional("ban", &ban)?);
    let over = optional("over", &over)?;
    Ok(Limit { rate, burst, per, prefix4, prefix6, ban, over })
}

fn matches(given: &v1::Rule) -> Result<Vec<Match>> {
    let on = |field: Field| {
        Match::parse(field, &given.texts(field))
            .map_err(|cause| error!(Invalid, "{}: {cause}", field.key()))
    };
    Field::ALL.into_iter().filter_map(|field| on(field).transpose()).collect()
}

/// Parses a capture's filter, and checks it as a rule's matches are checked.
pub fn filter(given: Option<&v1::Rule>) -> Result<Vec<Match>> {
    let matches = given.map_or(Ok(Vec::new()), matches)?;
    let rule = Rule::new(parse("name", "filter")?, matches, Action::Pass);
    rule.validate().map(|()| rule.matches)
}
