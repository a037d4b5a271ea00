//! Names, checked once so that they are harmless in paths, labels and logs.

use std::borrow::Borrow;
use std::str::FromStr;
use std::sync::Arc;

use derive_more::{Deref, Display};
use xdpd_abi::tables::BLOCK_SET;

use crate::error::quoted;
use crate::text::text_value;

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deref, Display)]
        #[deref(forward)]
        pub struct $name(Arc<str>);

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }
        text_value!($name);
    };
}

name_type! {
    /// The name of a rule, a set, a CPU pool or a `forward:` target.
    Name
}

name_type! {
    /// A network device's name or altname: what the kernel allows, less control characters.
    DeviceName
}

impl Name {
    pub fn block() -> Self {
        Self(BLOCK_SET.into())
    }

    pub fn of_guard(number: u32) -> Self {
        Self(format!("guard-{number}").into())
    }

    pub fn is_block(&self) -> bool {
        &*self.0 == BLOCK_SET
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        let fits = (1..=64).contains(&text.len());
        if !fits || !text.chars().all(allowed) || text.starts_with(['.', '-']) {
            return Err(format!(
                "{} is not a valid name; use up to 64 letters, digits, '_', '-' and '.', \
                 starting with none of the last two",
                quoted(text)
            ));
        }
        Ok(Self(text.into()))
    }
}

impl DeviceName {
    /// A stand-in for test runs, whose policy needs some interface.
    pub fn any() -> Self {
        Self("any".into())
    }
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let forbidden = |c: char| c.is_control() || c.is_whitespace() || "/:".contains(c);
        let fits = (1..=127).contains(&text.len());
        if !fits || text.contains(forbidden) || matches!(text, "." | "..") {
            return Err(format!(
                "{} is not a valid interface name: those have up to 15 bytes (an altname 127), \
                 and no spaces, '/' or ':'",
                quoted(text)
            ));
        }
        Ok(Self(text.into()))
    }
}
