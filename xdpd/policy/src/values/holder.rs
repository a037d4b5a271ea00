//! Who an entry or a rule belongs to. An entry stays in its set while anyone holds it.

use std::borrow::Borrow;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use derive_more::{Deref, Display};
use sha2::{Digest, Sha256};

use crate::error::quoted;
use crate::{Name, Url};

const LIMIT_PREFIX: &str = "limit:";
const FEED_PREFIX: &str = "feed:";
/// Starts each tag. No name that a user gives can contain it.
const TAG_MARK: char = '\t';
const LOAD_TAG: &str = "\tload";

/// A name such as `operator` or `fail2ban:sshd`, and maybe tags that users never see.
///
/// Tags separate entries that share a holder name: `set load` entries from those added one by one,
/// and the entries of a client with the role `sets` from everyone else's. Use [`Holder::shown`] in
/// messages and listings. Serde keeps the tags, for the state database.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deref, Display)]
#[deref(forward)]
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Holder(Arc<str>);

macro_rules! built_in_holders {
    ($($(#[$doc:meta])* $name:ident),+) => {$(
        $(#[$doc])*
        pub fn $name() -> &'static Self {
            static HOLDER: LazyLock<Holder> = LazyLock::new(|| Holder(stringify!($name).into()));
            &HOLDER
        }
    )+};
}

impl Holder {
    built_in_holders! {
        /// Holds the config file's entries and rules.
        file,
        /// Holds what is added through the API without a holder's name.
        operator,
        guard,
        crowdsec,
        fleet
    }

    /// The holder of the bans that a rule's limit makes.
    pub fn of_limit(rule: &Name) -> Self {
        Self(format!("{LIMIT_PREFIX}{rule}").into())
    }

    /// One holder per URL, so that a failing URL keeps its last good list. Each shows as `feed`.
    pub fn of_feed(url: &Url) -> Self {
        Self(format!("{FEED_PREFIX}{}", short_hash(&url.to_string())).into())
    }

    /// Reads back what `Display` wrote, tags included. Users' text goes through `FromStr` instead.
    pub fn from_stored(text: &str) -> Self {
        Self(text.into())
    }

    /// Returns the holder with the client's tag, for the entries that this client adds.
    pub fn added_by(&self, client: &ClientTag) -> Self {
        Self(format!("{self}{}", client.0).into())
    }

    /// Returns the holder with the tag for entries that come from `set load`.
    pub fn for_load(&self) -> Self {
        Self(format!("{self}{LOAD_TAG}").into())
    }

    /// Whether the holder is `operator`, with or without tags.
    pub fn is_the_operator(&self) -> bool {
        self.shown() == &**Self::operator()
    }

    pub fn is_a_limit(&self) -> bool {
        self.0.starts_with(LIMIT_PREFIX)
    }

    pub fn is_a_feed(&self) -> bool {
        self.0.starts_with(FEED_PREFIX)
    }

    /// Whether the holder mirrors a remote source, whose entries no local command may change.
    pub fn is_a_source(&self) -> bool {
        self.is_a_feed() || self == Self::crowdsec() || self == Self::fleet()
    }

    /// Whether the name belongs to xdpd itself, so that users may not add entries under it.
    pub fn is_reserved(&self) -> bool {
        self.is_a_source() || self.is_a_limit() || matches!(&*self.0, "file" | "guard" | "feed")
    }

    /// The name that users see.
    pub fn shown(&self) -> &str {
        if self.is_a_feed() { "feed" } else { self.0.split(TAG_MARK).next().unwrap_or_default() }
    }
}

/// Accepts nearly any text, because fail2ban's jails may have any name.
impl FromStr for Holder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=128).contains(&text.len()) || text.contains(char::is_control) {
            return Err(format!("{} is not a name of up to 128 bytes on one line", quoted(text)));
        }
        Ok(Self(text.into()))
    }
}

impl Borrow<str> for Holder {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Marks the entries of one client with the role `sets`.
#[derive(Clone, Debug)]
pub struct ClientTag(String);

impl ClientTag {
    /// `subject` is written as in the config's `clients`.
    pub fn of(subject: &str) -> Self {
        Self(format!("{TAG_MARK}client={}", short_hash(subject)))
    }
}

/// Selects the holders whose entries a removal deletes. Never a feed, CrowdSec or the fleet.
#[derive(Clone, Debug, Default)]
pub struct HolderFilter {
    /// Only the entries that show under this name.
    pub name: Option<Holder>,
    /// Only the entries that this client has added.
    pub client: Option<ClientTag>,
}

impl HolderFilter {
    pub fn accepts(&self, holder: &Holder) -> bool {
        !holder.is_a_source()
            && self.name.as_ref().is_none_or(|name| holder.shown() == &**name)
            && self.client.as_ref().is_none_or(|client| holder.contains(&client.0))
    }
}

fn short_hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}
