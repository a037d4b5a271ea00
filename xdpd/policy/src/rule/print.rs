//! Prints a rule, either as a listing shows it or as the flags of `xdpctl rule add`.

use std::fmt::Display;

use itertools::Itertools;
use xdpd_abi::fields::Field;

use crate::error::shell_word;
use crate::{Limit, Match, Rule};

/// The order of what a listing prints after the matches. Other options follow, the comment last.
const LISTING_ORDER: [&str; 5] = ["mark", "limit", "syncookies", "priority", "log"];

/// A rule without its name and action. The values are text, so that xdpctl can also print values
/// that only a newer daemon understands.
#[derive(Default)]
pub struct RuleText {
    pub interfaces: Vec<String>,
    pub matches: Vec<(Field, Vec<String>)>,
    /// Each limit's rate and options.
    pub limits: Vec<(String, Vec<OptionText>)>,
    pub options: Vec<OptionText>,
}

/// The key of an option that is set, and its value. A `bool` option is printed as its key alone.
pub type OptionText = (&'static str, Option<String>);

pub trait OptionValue {
    /// Returns `None` if the option is not set.
    fn text(&self, key: &'static str) -> Option<OptionText>;
}

impl OptionValue for bool {
    fn text(&self, key: &'static str) -> Option<OptionText> {
        self.then_some((key, None))
    }
}

impl<T: Display> OptionValue for Option<T> {
    fn text(&self, key: &'static str) -> Option<OptionText> {
        self.as_ref().map(|value| (key, Some(value.to_string())))
    }
}

/// Collects the [`OptionText`]s of some variables, or of a rule's options. The rule may also be
/// the API's message, whose fields have the same names.
#[macro_export]
macro_rules! option_texts {
    ([$($key:ident),+]) => {
        [$($crate::OptionValue::text($key, stringify!($key))),+].into_iter().flatten().collect()
    };
    ($rule:ident) => {
        $crate::rule_options!(option_texts $rule)
    };
    ($rule:ident $($(#[$doc:meta])+ $key:ident $details:tt)+) => {{
        $(let $key = &$rule.$key;)+
        option_texts!([$($key),+])
    }};
}

impl RuleText {
    pub fn of_matches<'a>(matches: impl IntoIterator<Item = &'a Match>) -> Self {
        let matches = matches.into_iter().map(|condition| (condition.field(), condition.texts()));
        Self { matches: matches.collect(), ..Self::default() }
    }

    /// For example, `proto tcp dport 80,443 limit 10/s per src log # web`.
    pub fn listing(&self) -> String {
        let given = self.conditions().map(|(key, values)| format!("{key} {}", values.join("|")));
        let matches = given.reduce(|all, next| all + " " + &next).unwrap_or("everything".into());
        let word = |(key, value): &OptionText| match (*key, value) {
            (_, None) => format!(" {key}"),
            ("prefix4" | "prefix6", Some(length)) => format!(" /{length}"),
            ("comment", Some(text)) => format!(" # {text}"),
            (_, Some(value)) => format!(" {key} {value}"),
        };
        let limits = self.limits.iter().map(|(rate, options)| {
            ("limit", format!(" limit {rate}{}", options.iter().map(word).join("")))
        });
        let rest = self.options.iter().map(|option| (option.0, word(option))).chain(limits);
        let rank = |key| LISTING_ORDER.iter().take_while(|&&earlier| earlier != key).count();
        let rest = rest.sorted_by_key(|&(key, _)| (rank(key), key == "comment"));
        matches + &rest.map(|(_, text)| text).join("")
    }

    /// For example, `--proto tcp --dport 80,443 --limit 10/s,per=src --log`, quoted for a shell.
    pub fn flags(&self) -> String {
        let flag = |key: &str, value: Option<&str>| {
            let value = value.map(|value| format!(" {}", shell_word(value)));
            format!("--{}{}", key.replace('_', "-"), value.unwrap_or_default())
        };
        let matches = self
            .conditions()
            .flat_map(|(key, values)| values.into_iter().map(move |value| flag(key, Some(&value))));
        let limits = self.limits.iter().map(|(rate, options)| {
            let pairs =
                options.iter().map(|(key, value)| format!(",{key}={}", value.iter().format("")));
            format!("--limit {rate}{}", pairs.format(""))
        });
        let options = self.options.iter().map(|(key, value)| flag(key, value.as_deref()));
        matches.chain(limits).chain(options).join(" ")
    }

    /// Returns the key and the values of `interfaces` and of each match. A key's values are joined
    /// with commas, unless a value can contain commas itself, as `syn,!ack` does.
    fn conditions(&self) -> impl Iterator<Item = (&'static str, Vec<String>)> {
        let interfaces =
            (!self.interfaces.is_empty()).then(|| ("interfaces", vec![self.interfaces.join(",")]));
        let given = self.matches.iter().filter(|(_, values)| !values.is_empty());
        interfaces.into_iter().chain(given.map(|(field, values)| {
            let has_commas = field.syntax().joins_with_commas();
            (field.key(), if has_commas { values.clone() } else { vec![values.join(",")] })
        }))
    }
}

impl Rule {
    pub fn text(&self) -> RuleText {
        let limit = |Limit { rate, burst, per, prefix4, prefix6, ban, over }: &Limit| {
            (rate.to_string(), option_texts!([burst, per, prefix4, prefix6, ban, over]))
        };
        RuleText {
            interfaces: self.interfaces.texts(),
            limits: self.limits.iter().map(limit).collect(),
            options: option_texts!(self),
            ..RuleText::of_matches(&self.matches)
        }
    }
}
