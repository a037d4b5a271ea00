//! Reads and writes a message's match fields by [`Field`]. The build fails if a message lacks one.

use xdpd_abi::fields::Field;

use crate::v1::{PacketFields, Rule};

/// Converts a message field to and from the texts of its values. No texts means that it is unset.
pub trait Texts {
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

/// `fragment` is a boolean, so any other values go in `fragment_kinds`.
fn split_fragment(texts: Vec<String>) -> (Vec<String>, Vec<String>) {
    match &texts[..] {
        [only] if only.parse::<bool>().is_ok() => (texts, Vec::new()),
        _ => (Vec::new(), texts),
    }
}

macro_rules! accessors {
    ($message:ty: $($field:ident $key:ident)+) => {
        impl $message {
            pub const FIELDS: &[Field] = &[$(Field::$field),+];

            /// Returns the field's values, which are empty if it is left out.
            pub fn texts(&self, field: Field) -> Vec<String> {
                let mut texts = Vec::new();
                $(if field == Field::$field {
                    texts = self.$key.to_texts();
                })+
                if field == Field::Fragment {
                    texts.extend_from_slice(&self.fragment_kinds);
                }
                texts
            }

            pub fn set_texts(&mut self, field: Field, mut texts: Vec<String>) {
                if field == Field::Fragment {
                    (texts, self.fragment_kinds) = split_fragment(texts);
                }
                $(if field == Field::$field {
                    return self.$key = Texts::from_texts(texts);
                })+
            }
        }
    };
}

/// The first row, the receive queue, is not part of a frame, so `PacketFields` leaves it out.
macro_rules! of_messages {
    (RxQueue $queue:ident $queue_details:tt $($field:ident $key:ident $details:tt)+) => {
        accessors!(Rule: RxQueue $queue $($field $key)+);
        accessors!(PacketFields: $($field $key)+);
    };
}

xdpd_abi::match_fields!(of_messages);
