//! Suggests the option that would make a refused line load.

use crate::options::FORMAT_WORDS;
use crate::syntax::columns::Words;
use crate::syntax::{cells, columns, free_text};
use crate::values::address;

/// Returns a suffix for the error message, like `; or use --column 2`. Empty if no option helps.
pub(crate) fn for_line(line: &str) -> String {
    if let Some(number @ 2..) = cells::address_column(line) {
        return format!("; or use {}", column(number));
    }
    let first = Words(columns::strip_comment(line).0).next().map_or("", |word| word.text);
    let is_broken_range = address::may_be_typo(first) && first.contains(['-', ';']);
    match free_text::blocks(line) {
        Ok(found) if !found.is_empty() && !is_broken_range => format!("; or use {FORMAT_WORDS}"),
        _ => String::new(),
    }
}

pub(crate) fn column(number: impl std::fmt::Display) -> String {
    format!("--column {number} (column = {number} in the config)")
}
