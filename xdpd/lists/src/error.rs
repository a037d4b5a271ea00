//! The error for a refused list, and safe quoting of list text in messages.

use std::io;

use derive_more::Display;

/// Stands for a byte that is not UTF-8, such as an accent, dash or quote in Windows-1252.
pub(crate) const BAD_BYTE: char = char::REPLACEMENT_CHARACTER;
pub(crate) const NOT_UTF8: &str = "has a byte that is not UTF-8: save the file as UTF-8";

/// Why a list was refused. The caller adds the file's name.
#[derive(Clone, Debug, Display)]
#[display("{}{cause}", line.map_or(String::new(), |line| format!("line {line}: ")))]
pub struct Error {
    pub line: Option<u64>,
    pub cause: String,
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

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

impl std::error::Error for Error {}

/// Long enough for a range of two full IPv6 addresses.
const MAX_QUOTED_CHARS: usize = 80;

/// Quotes, escapes and shortens untrusted text, so that it is safe in a message on a terminal.
pub fn quote(text: &str) -> String {
    let shown: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
