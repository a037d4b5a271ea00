//! A set's config: its list files, feeds and CrowdSec source, and the limits on its entries.

use std::path::PathBuf;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use xdpd_lists::Prefix;

use crate::error::{Result, bail};
use crate::text::Value;
use crate::{Entries, List, Name, Reason, Seconds, Time, Url, Widths};

#[derive(Clone, Debug, Default)]
pub struct SetConfig {
    /// Absolute paths, which may have wildcards.
    pub files: Vec<PathBuf>,
    pub options: xdpd_lists::Options,
    /// The entries that are written in the config file itself.
    pub inline: Vec<(Prefix, Option<Time>)>,
    /// Sorted, with adjacent prefixes merged.
    pub exclude: Vec<Prefix>,
    /// Sets whose members are excluded too. Those sets may not exclude other sets themselves.
    pub exclude_sets: Vec<Name>,
    pub widths: Widths,
    pub max_shrink: Option<Share>,
    pub feeds: Feeds,
    pub crowdsec: Option<Crowdsec>,
}

impl SetConfig {
    /// Adds the inline entries that expire to `list`, which has the config's permanent entries.
    pub fn with_inline(&self, list: Arc<List>) -> Entries {
        let mut entries = Entries::from(list);
        for &(prefix, expiry) in self.inline.iter().filter(|(_, expiry)| expiry.is_some()) {
            entries.add(prefix, expiry);
        }
        let files = self.files.iter().map(|path| path.display().to_string());
        let places =
            files.chain((!self.inline.is_empty()).then(|| "the config".into())).join(" or ");
        entries.list_reason = (!places.is_empty()).then(|| Reason::of_list(&places));
        entries
    }
}

impl Value for xdpd_lists::Country {}
impl Value for xdpd_lists::Asn {}

/// The fraction of its entries, from 0 to 1, that a list may lose in one update.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Share(f64);

impl Share {
    pub const HALF: Self = Self(0.5);

    pub fn check_shrink(self, before: usize, after: usize) -> Result<()> {
        if before.saturating_sub(after) as f64 > self.0 * before as f64 {
            bail!(
                Refused,
                "the list has shrunk from {before} to {after} entries, by more than max_shrink = {} \
                 allows; if that is right, raise max_shrink, to 1 at most",
                self.0
            );
        }
        Ok(())
    }
}

impl TryFrom<f64> for Share {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        match (0.0..=1.0).contains(&share) {
            true => Ok(Self(share)),
            false => Err(format!("{share} is not a share from 0 to 1, like 0.5")),
        }
    }
}

/// The URLs that a set's lists are fetched from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Feeds {
    pub urls: Vec<Url>,
    pub refresh: Option<Seconds>,
    pub headers_file: Option<PathBuf>,
}

impl Feeds {
    pub fn refresh(&self) -> Seconds {
        self.refresh.unwrap_or(Seconds(3600))
    }
}

/// The CrowdSec local API that a set follows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Crowdsec {
    pub url: Url,
    pub key_file: PathBuf,
    pub poll: Option<Seconds>,
}

impl Crowdsec {
    pub fn poll(&self) -> Seconds {
        self.poll.unwrap_or(Seconds(5))
    }
}
