//! One holder's claim on an entry: until when, since when and why.

use std::str::FromStr;
use std::sync::Arc;

use derive_more::{Deref, Display};

use crate::text::text_value;
use crate::{Time, outlasts};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hold {
    /// `None` means that the entry never expires.
    pub expiry: Option<Time>,
    /// Shared by the entries that were added together. Entries from a list have none.
    pub origin: Option<Arc<Origin>>,
}

impl Hold {
    pub fn until(expiry: Option<Time>) -> Self {
        Self { expiry, origin: None }
    }

    pub fn new(expiry: Option<Time>, added_at: Time, reason: Option<Reason>) -> Self {
        Self { expiry, origin: Some(Arc::new(Origin { added_at, reason })) }
    }

    /// Keeps the later expiry of the two. The origin stays, unless `later` gives another reason.
    pub fn merged(&self, later: &Self) -> Self {
        let is_new_case = later.reason().is_some() && later.reason() != self.reason();
        Self {
            expiry: if outlasts(later.expiry, self.expiry) { later.expiry } else { self.expiry },
            origin: if is_new_case { later } else { self }.origin.clone(),
        }
    }

    pub fn added_at(&self) -> Option<Time> {
        self.origin.as_ref().map(|origin| origin.added_at)
    }

    pub fn reason(&self) -> Option<&Reason> {
        self.origin.as_ref()?.reason.as_ref()
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub added_at: Time,
    pub reason: Option<Reason>,
}

/// Free text, short enough to be stored with each entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deref, Display)]
#[deref(forward)]
pub struct Reason(Arc<str>);

impl Reason {
    const MAX_BYTES: usize = 256;

    pub fn of_list(place: &str) -> Self {
        Self::shortened(&format!("listed in {place}"))
    }

    /// Cuts an overlong text instead of refusing it, for reasons that no user has typed.
    pub fn shortened(text: &str) -> Self {
        Self(text[..text.floor_char_boundary(Self::MAX_BYTES)].into())
    }
}

impl FromStr for Reason {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.len() <= Self::MAX_BYTES {
            true => Ok(Self(text.into())),
            false => Err(format!("it may have {} bytes; shorten it", Self::MAX_BYTES)),
        }
    }
}

text_value!(Reason);
