//! Reaches a message's match fields by [`Field`]. One that a message lacks fails the build.

use xdpd_abi::fields::Field;

use crate::v1::{PacketFields, Rule};

/// The type of a match field in a message.
trait Texts {
    fn to_texts(&self) -> Vec<String>;
    fn from_texts(texts: Vec<String>) -> Self;
}

impl Texts for Vec<String> {
    fn to_texts(&self) -> Vec<String> {
        self.clone()
    }

    fn from_texts(texts: Vec<String>) -> Self {
        texts
    }
}

impl<T: ToString + std::str::FromStr> Texts for Option<T> {
    fn to_texts(&self) -> Vec<String> {
        self.iter().map(T::to_string).collect()
    }

    fn from_texts(texts: Vec<String>) -> Self {
        texts.last()?.parse().ok()
    }
}

impl Texts for bool {
    fn to_texts(&self) -> Vec<String> {
        self.then_some(true).to_texts()
    }

    fn from_texts(texts: Vec<String>) -> Self {
        Option::from_texts(texts).unwrap_or(false)
    }
}

macro_rules! of_rule {
    ($($field:ident $key:ident $details:tt)+) => {
        impl Rule {
            /// Empty if the field is left out.
            pub fn texts(&self, field: Field) -> Vec<String> {
                match field {
                    $(Field::$field => self.$key.to_texts()),+
                }
            }

            pub fn set_texts(&mut self, field: Field, texts: Vec<String>) {
                match field {
                    $(Field::$field => self.$key = Texts::from_texts(texts)),+
                }
            }
        }
    };
}

/// The receive queue, which comes first, is no part of a frame.
macro_rules! of_packet {
    (RxQueue $queue:ident $queue_details:tt $($field:ident $key:ident $details:tt)+) => {
        impl PacketFields {
            pub const FIELDS: &[Field] = &[$(Field::$field),+];

            pub fn text(&self, field: Field) -> Option<String> {
                match field {
                    Field::RxQueue => None,
                    $(Field::$field => self.$key.to_texts().pop()),+
                }
            }

            pub fn set_text(&mut self, field: Field, text: String) {
                match field {
                    Field::RxQueue => {}
                    $(Field::$field => self.$key = Texts::from_texts(vec![text])),+
                }
            }
        }
    };
}

xdpd_abi::match_fields!(of_rule);
xdpd_abi::match_fields!(of_packet);
