//! Suggests the option that would make a refused line load.

use crate::columns::{self, Words};
use crate::error::Error;
use crate::options::{FORMAT_MMDB, FORMAT_WORDS};
use crate::{address, table, words};

/// Returns a suffix for the error message, like `; or use --column 2`. Empty if no option helps.
pub(crate) fn for_line(line: &str) -> String {
    if let Some(number @ 2..) = table::address_column(line) {
        return format!("; or use {}", column(number));
    }
    let first = Words(columns::strip_comment(line).0).next().map_or("", |word| word.text);
    let is_broken_range = address::may_be_typo(first) && first.contains(['-', ';']);
    match words::blocks(line) {
        Ok(found) if !found.is_empty() && !is_broken_range => format!("; or use {FORMAT_WORDS}"),
        _ => String::new(),
    }
}

pub(crate) fn column(number: impl std::fmt::Display) -> String {
    format!("--column {number} (column = {number} in the config)")
}

pub(crate) fn refuse_binary(number: u64, line: &str) -> Result<(), Error> {
    if !line.contains('\0') {
        return Ok(());
    }
    let cause = "the list holds binary data, or text in two encodings: save it as UTF-8";
    Err(Error::at(number, format!("{cause}; for a MaxMind database, use {FORMAT_MMDB}")))
}
