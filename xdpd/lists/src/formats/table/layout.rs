//! Works out a table's delimiter and columns from its first lines.

use super::lines::is_comment;
use super::selectors::{self, Selector};
use crate::error::{BAD_BYTE, Error, NOT_UTF8, Result, quote};
use crate::options::{FORMAT_RIR, JSON_FIELD};
use crate::syntax::cells::{DELIMITERS, Row, split};
use crate::syntax::kind;
use crate::values::address;
use crate::{Block, Column, Options};

/// A table's delimiter and the indexes of its columns, counted from 0.
pub(super) struct Layout {
    pub delimiter: u8,
    pub address: usize,
    /// Whether the `column` option chose the address column.
    pub is_address_explicit: bool,
    pub country: Option<usize>,
    pub asn: Option<usize>,
}

impl Layout {
    /// Works out the layout from the first lines, `head`. Returns `None` if the list has no rows.
    pub(super) fn of(head: &[String], first_line: u64, options: &Options) -> Result<Option<Self>> {
        let is_row = |line: &&String| !line.trim_ascii().is_empty() && !is_comment(line, b';');
        let Some(first) = head.iter().find(is_row) else {
            let is_whole = head.len() < super::lines::HEAD_LINES;
            let cause = format!("the table does not start within {} lines", head.len());
            return if is_whole { Ok(None) } else { Err(Error::at(first_line, cause)) };
        };
        if kind::is_registry_row(first) {
            return Err(Error::whole(format!("this is a registry's statistics: use {FORMAT_RIR}")));
        }
        if first.starts_with('{') || first.starts_with("[{") || first == "[" {
            let cause = format!("this is JSON, which has no columns: use {JSON_FIELD}");
            return Err(Error::whole(cause));
        }
        // Keep a comment line that has an odd number of quotes: it may end a quoted cell.
        let is_text = |line: &&String| is_row(line) || line.matches('"').count() % 2 == 1;
        let text: String = head.iter().filter(is_text).flat_map(|line| [line, "\n"]).collect();
        let delimiter = delimiter(&text);
        let rows = split(&text, delimiter);
        // Some lists have their header in a comment.
        let above =
            head.iter().take_while(|line| !is_row(line) || !address::mentions_address(line));
        let uncommented = above.map(|line| line.trim_start_matches(['#', ' ']));
        let headers: Vec<Row> = uncommented.flat_map(|line| split(line, delimiter)).collect();
        let named = |is_wanted: &dyn Fn(&str) -> bool| {
            headers.iter().rev().find_map(|row| row.iter().position(|cell| is_wanted(cell)))
        };
        let address = match &options.column {
            None => 0,
            Some(Column::Number(number)) => number.get() - 1,
            Some(Column::Header(name)) => named(&|cell| cell.eq_ignore_ascii_case(name))
                .ok_or_else(|| no_such_header(name, &headers))?,
        };
        let has_address = |row: &&Row| row.iter().any(|cell| address::mentions_address(cell));
        let entries: Vec<&Row> = rows.iter().filter(has_address).collect();
        let find = |selector: &Selector, is_wanted: bool| {
            is_wanted.then(|| selector.find(&headers, &entries, address)).transpose()
        };
        Ok(Some(Self {
            delimiter,
            address,
            is_address_explicit: options.column.is_some(),
            country: find(&selectors::COUNTRY, !options.countries.is_empty())?,
            asn: find(&selectors::ASN, !options.asns.is_empty())?,
        }))
    }
}

/// Picks the delimiter that gives the most rows a cell with only an address or address:port.
fn delimiter(text: &str) -> u8 {
    let is_lone = |cell: &String| {
        address::mentions_address(cell) && !cell.bytes().any(|byte| DELIMITERS.contains(&byte))
            || Block::parse(cell).is_ok()
    };
    let fitting = |&delimiter: &u8| {
        split(text, delimiter).iter().filter(|row| row.iter().any(is_lone)).count()
    };
    DELIMITERS.into_iter().rev().max_by_key(fitting).unwrap_or(b',')
}

fn no_such_header(name: &str, headers: &[Row]) -> Error {
    let found = match headers.last() {
        Some(cells) => format!("the last row above the addresses is {}", quote(&cells.join(", "))),
        None => "the table has no header".into(),
    };
    let mut cause = format!("no column is headed {}, and {found}: give its number", quote(name));
    if let Some(cell) = headers.iter().flatten().rfind(|cell| cell.contains(BAD_BYTE)) {
        cause += &format!("; {} {NOT_UTF8}", quote(cell));
    }
    Error::whole(cause)
}

/// Whether a row above the first address is a title or a header, and not a mistyped entry.
pub(super) fn is_heading(cells: &[&str]) -> bool {
    let is_filled = |cell: &&&str| !cell.is_empty();
    let is_title = cells.iter().filter(is_filled).count() == 1;
    let is_typo = |cell: &&str| address::is_mangled(cell) && !(is_title && cell.contains(' '));
    !cells.iter().any(|cell| address::mentions_address(cell) || is_typo(cell))
}
