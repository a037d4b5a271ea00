//! The one error type: a message for a person, and a kind for a program.

use std::fmt::Display;

pub use xdpd_lists::quote as quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The input is wrong in itself.
    Invalid,
    NotFound,
    Exists,
    /// The policy or the host does not allow it now.
    Refused,
    /// The caller's role does not allow it.
    Forbidden,
    /// A limit is reached, or the disk is full.
    Exhausted,
    /// Someone else changed the policy first.
    Conflict,
    /// The change would cut off the session that the caller asked to have protected.
    CutsOff,
    /// The kernel, the disk or the database failed.
    Failed,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    /// The config keys that lead to the bad value, such as `["rules", "web", "dport"]`.
    pub place: Vec<String>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), place: Vec::new() }
    }

    /// Puts `keys` in front of `place`.
    pub fn at(mut self, keys: &[&str]) -> Self {
        self.place.splice(..0, keys.iter().map(|key| key.to_string()));
        self
    }

    /// Names the object that the error is about: "pool web" in the message, `pools.web` in `place`.
    pub(crate) fn within(self, kind: &str, name: &str) -> Self {
        self.prefixed(format_args!("{kind} {name}")).at(&[&format!("{kind}s"), name])
    }

    pub fn prefixed(mut self, context: impl Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

/// `error!(Kind, "format", ...)`
#[doc(hidden)]
#[macro_export]
macro_rules! make_error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Kind::$kind, format_args!($($message)+))
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! return_error {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

pub use {make_error as error, return_error as bail};

/// Turns a system error into an [`Error`] that says what was being done.
pub trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| error!(Failed, "{doing}: {}", with_sources(&cause)))
    }
}

pub fn with_sources(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let source = source.to_string();
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}

/// Escapes control characters, so that text stays on one line and cannot control a terminal.
pub fn one_line(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text.into() }
}

/// Quotes text for a shell. Suggested commands get pasted, and a name may hold any character.
pub fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/,:".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
