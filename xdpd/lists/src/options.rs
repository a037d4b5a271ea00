//! What the operator can say about a list, and how messages name it.

use std::fmt;
use std::str::FromStr;

use crate::error::quote;

/// The size of a list, both before and after decompression.
pub const MAX_LIST_BYTES: u64 = 1 << 30;
/// The number of distinct prefixes.
pub const MAX_ENTRIES: usize = 16_777_216;

pub(crate) const FORMAT_RANGES: &str = "--format ranges (format = \"ranges\" in the config)";
pub(crate) const SKIP_INVALID: &str = "--skip-invalid (skip_invalid = true in the config)";
pub(crate) const ALLOW_EMPTY: &str = "--allow-empty (allow_empty = true in the config)";
pub(crate) const JSON_FIELD: &str = "--json-field NAME (json_field = \"NAME\" in the config)";

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Format,
    /// Count bad lines instead of refusing the list.
    pub skip_invalid: bool,
    /// Accept a list without entries.
    pub allow_empty: bool,
    /// The only JSON member to read: a name, or the end of a dotted path.
    pub json_field: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Auto,
    /// The first two columns are the first and last address of a range.
    Ranges,
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "ranges" => Ok(Self::Ranges),
            _ => Err(format!("{} is not a list format: use \"auto\" or \"ranges\"", quote(text))),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Ranges => "ranges",
        })
    }
}
