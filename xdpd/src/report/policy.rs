//! Converts the policy's rules and settings to the API's types, using `xdpd_policy`'s macro tables.
//!
//! Each message is built without `..`, so a protobuf field that is in no table fails the build.

use std::fmt::Display;
use std::ops::Deref;

use xdpd_policy::{Limit, Rule};
use xdpd_proto::v1;

/// A policy value that converts to the type `T` in the API.
pub trait ToApi<T> {
    fn to_api(&self) -> T;
}

impl<T: Display> ToApi<Option<String>> for Option<T> {
    fn to_api(&self) -> Option<String> {
        self.as_ref().map(T::to_string)
    }
}

impl<T: Display, List: Deref<Target = [T]>> ToApi<Vec<String>> for Option<List> {
    fn to_api(&self) -> Vec<String> {
        self.as_deref().unwrap_or_default().iter().map(T::to_string).collect()
    }
}

impl ToApi<Option<bool>> for Option<bool> {
    fn to_api(&self) -> Self {
        *self
    }
}

impl ToApi<Option<u32>> for Option<u32> {
    fn to_api(&self) -> Self {
        *self
    }
}

macro_rules! settings_to_api {
    ($name:ident, $message:ident; $($(#[$doc:meta])+ $key:ident ($($details:tt)+) $(file_only $skip:tt)*)+) => {
        impl ToApi<v1::$message> for xdpd_policy::$name {
            fn to_api(&self) -> v1::$message {
                let settings = self.with_defaults();
                v1::$message { $($key: settings.$key.to_api()),+ }
            }
        }
    };
}

xdpd_policy::interface_settings!(settings_to_api);
xdpd_policy::pool_settings!(settings_to_api);
xdpd_policy::forward_settings!(settings_to_api);
xdpd_policy::guard_settings!(settings_to_api);
xdpd_policy::network_settings!(settings_to_api);

macro_rules! rule_to_api {
    ([$($field:ident)+] $($(#[$doc:meta])+ $option:ident $details:tt)+) => {
        impl ToApi<v1::Rule> for Rule {
            fn to_api(&self) -> v1::Rule {
                let mut listed = v1::Rule {
                    name: self.name.to_string(),
                    action: self.action.to_string(),
                    interfaces: self.interfaces.texts(),
                    limits: self.limits.iter().map(limit).collect(),
                    $($option: self.$option.clone(),)+
                    $($field: Default::default(),)+
                    fragment_kinds: Vec::new(),
                };
                for condition in &self.matches {
                    listed.set_texts(condition.field(), condition.texts());
                }
                listed
            }
        }
    };
}

/// Hands `rule_to_api` the keys of the match fields, and then the options.
macro_rules! with_options {
    ($($field:ident $key:ident $details:tt)+) => {
        xdpd_policy::rule_options!(rule_to_api [$($key)+]);
    };
}

xdpd_abi::match_fields!(with_options);

fn limit(limit: &Limit) -> v1::Limit {
    let (prefix4, prefix6) = limit.prefix_lengths().unzip();
    v1::Limit {
        rate: limit.rate.to_string(),
        burst: Some(limit.burst()),
        per: Some(limit.per().to_string()),
        prefix4,
        prefix6,
        ban: limit.ban.to_api(),
        over: limit.over.to_api(),
    }
}
