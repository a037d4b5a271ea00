//! Lets the config file, the API and the database share one spelling of each value.

use std::fmt::{self, Display};
use std::str::FromStr;

use derive_more::Deref;
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};

/// A value that is read from text, with an error that names the cause and the fix.
pub trait Value: FromStr<Err = String> + Display {
    /// Whether `"a,b"` stands for two values.
    const COMMA_SEPARATES: bool = true;
}

/// Implements [`Value`] and serde through `FromStr` and `Display`.
#[macro_export]
macro_rules! text_value {
    (@serde $type:ty $(, $($generics:tt)+)?) => {
        impl<$($($generics)+)?> serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }
        impl<'de, $($($generics)+)?> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                input.deserialize_any($crate::text::Scalar(str::parse))
            }
        }
    };
    ($type:ty $(, $($generics:tt)+)?) => {
        impl<$($($generics)+)?> $crate::text::Value for $type {}
        $crate::text::text_value!(@serde $type $(, $($generics)+)?);
    };
}

/// Defines an enum of keywords. The first is the default.
#[macro_export]
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident, $what:literal: $($variant:ident = $word:literal),+ $(,)?) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { #[default] $($variant),+ }

        impl std::str::FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!(
                        "{} is not {}; use {}",
                        $crate::error::quoted(text), $what, [$($word),+].join(", ")
                    )),
                }
            }
        }
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),+ })
            }
        }
        $crate::text::text_value!($name);
    };
}

pub use {keywords, text_value};

/// A serde visitor that reads a string, or a number as if it had been quoted.
pub struct Scalar<T>(pub fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a whole number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text.trim()).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// One value or a list. Empty only if the key was left out. An explicit `[]` is refused: it reads
/// as "match nothing", but in a rule it would match everything.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deref)]
#[deref(forward)]
pub struct AnyOf<T>(Vec<T>);

impl<T> Default for AnyOf<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> From<T> for AnyOf<T> {
    fn from(only: T) -> Self {
        Self(vec![only])
    }
}

impl<T> FromIterator<T> for AnyOf<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl<T: Value> AnyOf<T> {
    pub fn parse(texts: &[impl AsRef<str>]) -> Result<Self, String> {
        let parts = texts.iter().flat_map(|text| {
            text.as_ref().split(|c| c == ',' && T::COMMA_SEPARATES).map(|part| part.trim().parse())
        });
        parts.collect::<Result<_, _>>().map(Self)
    }

    pub fn texts(&self) -> Vec<String> {
        self.iter().map(T::to_string).collect()
    }
}

impl<T: Serialize> Serialize for AnyOf<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [one] => one.serialize(out),
            many => many.serialize(out),
        }
    }
}

impl<'de, T: Value> Deserialize<'de> for AnyOf<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let parse = &|text: &str| Self::parse(&[text]).map(|values| values.0);
        OneOrMore { parse, takes_booleans: false }.deserialize(input).map(Self)
    }
}

/// Reads a string, a number or a list of them.
pub struct OneOrMore<'a, T> {
    /// Parses one string, which may hold several values.
    pub parse: &'a dyn Fn(&str) -> Result<Vec<T>, String>,
    pub takes_booleans: bool,
}

impl<'de, T> DeserializeSeed<'de> for OneOrMore<'_, T> {
    type Value = Vec<T>;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Vec<T>, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de, T> Visitor<'de> for OneOrMore<'_, T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a whole number, or a list of them")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        (self.parse)(text).map_err(E::custom)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Vec<T>, E> {
        match self.takes_booleans {
            true => self.visit_str(&value.to_string()),
            false => Err(E::invalid_type(de::Unexpected::Bool(value), &self)),
        }
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        let mut values = Vec::new();
        while let Some(more) = list.next_element_seed(OneOrMore { ..self })? {
            values.extend(more);
        }
        if values.is_empty() {
            return Err(de::Error::custom("the list is empty; give a value, or remove the key"));
        }
        Ok(values)
    }
}
