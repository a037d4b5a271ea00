//! The fleet's keys, and their values in JSON.
//!
//! ```text
//! PREFIX/policy/cluster                       which cluster this is; every change touches it last
//! PREFIX/policy/entries/SET/ADDRESS@HOLDER
//! PREFIX/policy/rules/NAME
//! PREFIX/hosts/NAME                           what a host enforces
//! PREFIX/online/NAME                          there while the host renews its lease
//! ```

use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xdpd_lists::{Block, Prefix};
use xdpd_policy::error::quoted;
use xdpd_policy::{Hold, Holder, Name, Reason, Rule, Time};

const VERSION: u32 = 1;
/// The holder of the entries that `fleet restore` writes. Their reason names the original holder.
pub const RESTORED: &str = "restored";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

pub fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, record }).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let bad =
        |cause: serde_json::Error| format!("it cannot be read: {}", quoted(&cause.to_string()));
    match serde_json::from_slice::<Versioned<()>>(bytes).map_err(bad)?.version {
        VERSION => serde_json::from_slice(bytes).map_err(bad),
        other => Err(format!("it has version {other}, and this xdpd reads {VERSION}; upgrade it")),
    }
}

/// Identifies a cluster. One that comes back empty gets a new id, so the hosts notice the loss.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub id: String,
    /// The cluster's earlier ids, whose records an admin has restored or given up.
    #[serde(default)]
    pub replaces: Vec<String>,
}

impl Cluster {
    pub fn fresh() -> Self {
        Self { id: format!("{:032x}", fastrand::u128(..)), replaces: Vec::new() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EntryRecord {
    /// The host that wrote the record.
    pub host: String,
    pub added_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

impl EntryRecord {
    pub fn new(host: &str, hold: &Hold) -> Self {
        let added_at = hold.added_at().unwrap_or_else(Time::now);
        let reason = hold.reason().cloned();
        Self { host: host.into(), added_at, expires_at: hold.expiry, reason }
    }

    pub fn hold(&self) -> Hold {
        Hold::new(self.expires_at, self.added_at, self.reason.clone())
    }

    /// Returns the `Hold` for a host's set, where the holder is `fleet` and the reason names `by`.
    pub fn hold_on_a_host(&self, by: &str) -> Hold {
        let whose = format!("by {by} on {}", self.host);
        let reason = match &self.reason {
            Some(reason) if by == RESTORED => reason.clone(),
            Some(reason) => Reason::shortened(&format!("{whose}: {reason}")),
            None => Reason::shortened(&whose),
        };
        Hold::new(self.expires_at, self.added_at, Some(reason))
    }
}

#[derive(Serialize, Deserialize)]
pub struct RuleRecord {
    pub host: String,
    pub rule: Rule,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub xdpd: String,
    pub revision: i64,
    pub problems: Vec<String>,
}

/// A parsed key under `policy/`.
pub enum Key {
    Cluster,
    Entry(Name, Prefix, Holder),
    Rule(Name),
}

/// Builds and parses keys. The string is the prefix that they all start with.
#[derive(Clone)]
pub struct Keys(pub String);

impl Keys {
    pub fn policy(&self) -> String {
        format!("{}/policy/", self.0)
    }

    pub fn cluster(&self) -> String {
        self.policy() + "cluster"
    }

    /// Returns an entry's key. An empty `by` gives the prefix that all holders' keys share.
    pub fn entry(&self, set: &Name, prefix: Prefix, by: &str) -> String {
        format!("{}/policy/entries/{set}/{prefix}@{by}", self.0)
    }

    pub fn rule(&self, name: &Name) -> String {
        format!("{}/policy/rules/{name}", self.0)
    }

    pub fn host(&self, name: &str) -> String {
        format!("{}/hosts/{name}", self.0)
    }

    pub fn online(&self, name: &str) -> String {
        format!("{}/online/{name}", self.0)
    }

    /// Parses a key. An address must be spelled as xdpd writes it, or a removal would miss it.
    pub fn parse(&self, key: &[u8]) -> Option<Key> {
        let key = str::from_utf8(key).ok()?;
        match key.strip_prefix(&self.0)?.splitn(5, '/').collect_vec()[..] {
            ["", "policy", "cluster"] => Some(Key::Cluster),
            ["", "policy", "rules", name] => name.parse().ok().map(Key::Rule),
            ["", "policy", "entries", set, rest] => {
                let (set, (address, by)) = (set.parse().ok()?, rest.split_once('@')?);
                let prefix = address.parse::<Block>().ok()?.prefixes().next()?;
                let is_canonical = self.entry(&set, prefix, by) == key;
                is_canonical.then_some(Key::Entry(set, prefix, by.parse().ok()?))
            }
            _ => None,
        }
    }
}
