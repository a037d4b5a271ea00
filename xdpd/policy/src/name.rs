//! Names, checked once so that they are harmless in paths, labels and logs.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use sha2::{Digest, Sha256};
use xdpd_abi::tables::BLOCK_SET;

use crate::error::quoted;
use crate::text::text_value;
use crate::url::Url;

const LIMIT_HOLDER: &str = "limit:";
const FEED_HOLDER: &str = "feed:";

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }
        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
        text_value!($name);
    };
}

name_type! {
    /// Of a rule, set, pool or forward.
    Name
}

name_type! {
    /// A network device's name or altname: what the kernel allows, less control characters.
    DeviceName
}

name_type! {
    /// Who an entry or a rule belongs to. An entry stays in its set while anyone holds it.
    Holder
}

macro_rules! holders {
    ($($(#[$doc:meta])* $name:ident),+) => {$(
        $(#[$doc])*
        pub fn $name() -> &'static Self {
            static HOLDER: LazyLock<Holder> = LazyLock::new(|| Holder(stringify!($name).into()));
            &HOLDER
        }
    )+};
}

impl Holder {
    holders! {
        /// Of all that the config file has.
        file,
        /// Of what comes through the API under no other name.
        operator,
        guard,
        crowdsec,
        fleet
    }

    /// Of the bans that a rule's limit makes.
    pub fn of_limit(rule: &Name) -> Self {
        Self(format!("{LIMIT_HOLDER}{rule}").into())
    }

    /// Each URL has its own, so that one which fails keeps its last good list. All show as `feed`.
    pub fn of_feed(url: &Url) -> Self {
        Self(format!("{FEED_HOLDER}{}", hex::encode(&Sha256::digest(url.to_string())[..8])).into())
    }

    pub fn is_a_limit(&self) -> bool {
        self.0.starts_with(LIMIT_HOLDER)
    }

    pub fn is_a_feed(&self) -> bool {
        self.0.starts_with(FEED_HOLDER)
    }

    /// Whether its entries are a copy of something elsewhere, which no local command changes.
    pub fn is_a_source(&self) -> bool {
        self.is_a_feed() || self == Self::crowdsec() || self == Self::fleet()
    }

    /// Whether it is one of xdpd's own.
    pub fn is_reserved(&self) -> bool {
        self.is_a_source() || self.is_a_limit() || matches!(&*self.0, "file" | "guard" | "feed")
    }

    pub fn shown(&self) -> &str {
        if self.is_a_feed() { "feed" } else { self }
    }
}

/// Nearly any text, since a jail's name is not ours to choose.
impl FromStr for Holder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=128).contains(&text.len()) || text.contains(char::is_control) {
            return Err(format!("{} is not a name of up to 128 bytes on one line", quoted(text)));
        }
        Ok(Self(text.into()))
    }
}

impl Name {
    pub fn block() -> Self {
        Self(BLOCK_SET.into())
    }

    /// Of one of the guard's rules.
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
        if !(1..=64).contains(&text.len())
            || !text.chars().all(allowed)
            || text.starts_with(['.', '-'])
        {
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
    /// For a policy that is only tried, and needs some interface.
    pub fn any() -> Self {
        Self("any".into())
    }
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let forbidden = |c: char| c.is_control() || c.is_whitespace() || "/:".contains(c);
        if !(1..=127).contains(&text.len())
            || text.contains(forbidden)
            || matches!(text, "." | "..")
        {
            return Err(format!(
                "{} is not a valid interface name: those have up to 15 bytes (an altname 127), \
                 and no spaces, '/' or ':'",
                quoted(text)
            ));
        }
        Ok(Self(text.into()))
    }
}
