//! The error for a refused list, and safe quoting of list text in messages.

use std::{fmt, io};

/// Stands for a byte that is not UTF-8, such as an accent, dash or quote in Windows-1252.
pub(crate) const BAD_BYTE: char = char::REPLACEMENT_CHARACTER;
pub(crate) const NOT_UTF8: &str = "has a byte that is not UTF-8: save the file as UTF-8";

/// Why a list was refused. The caller adds the file's name.
#[derive(Clone, Debug)]
pub struct Error {
    pub line: Option<u64>,
    pub cause: String,
}

impl Error {
    pub(crate) fn at(line: u64, cause: impl Into<String>) -> Self {
        Self { line: Some(line), cause: cause.into() }
    }

    pub(crate) fn whole(cause: impl Into<String>) -> Self {
        Self { line: None, cause: cause.into() }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::whole(error.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for Error {}

/// Long enough for a range of two full IPv6 addresses.
const MAX_QUOTED_CHARS: usize = 80;

/// Shortens, escapes and quotes text, because lists are untrusted and messages go to terminals.
pub(crate) fn quote(text: &str) -> String {
    let mut chars = text.chars();
    let shown: String = chars.by_ref().take(MAX_QUOTED_CHARS).collect();
    let ellipsis = if chars.next().is_some() { "..." } else { "" };
    format!("{shown:?}{ellipsis}")
}
