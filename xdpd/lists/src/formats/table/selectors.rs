//! Finds the columns by which a table's rows are selected: the country and the autonomous system.

use crate::error::{BAD_BYTE, Error, Result, quote};
use crate::syntax::cells::Row;
use crate::{Asn, Country};

/// Describes a column to look for. Headers are compared in lower case, without punctuation.
pub(super) struct Selector {
    /// What the column holds, for messages.
    contents: &'static str,
    /// The column's usual headers, the most trusted first.
    headers: &'static [&'static str],
    /// Words in the headers of other columns whose values look the same.
    lookalikes: &'static [&'static str],
    /// Whether the values alone identify the column, even if another column has one of `headers`.
    /// True for two-letter country codes. False for ASNs, since a number could be anything.
    has_distinctive_values: bool,
    is_value: fn(&str) -> bool,
}

pub(super) const COUNTRY: Selector = Selector {
    contents: "country codes",
    headers: &["country", "countrycode", "countryisocode", "isocode", "cc", "alpha2code"],
    // CA is also California, and SA is also South America.
    lookalikes: &["continent", "lang", "province", "region", "state", "subdivision"],
    has_distinctive_values: true,
    is_value: |cell| Country::parse(cell).is_some(),
};

pub(super) const ASN: Selector = Selector {
    contents: "autonomous systems",
    headers: &["asn", "as", "asnumber", "asnum", "autonomoussystemnumber"],
    lookalikes: &[],
    has_distinctive_values: false,
    is_value: |cell| Asn::parse(cell).is_some(),
};

/// Whether a cell has a value, and not one of the ways in which tables write "unknown".
pub(super) fn is_given(cell: &str) -> bool {
    !matches!(without_bad_bytes(cell), "" | "-" | "--" | "N/A" | "None" | "Unknown")
}

/// Trims what may have been curly quotes, or a dash for "unknown", in Windows-1252.
pub(super) fn without_bad_bytes(cell: &str) -> &str {
    cell.trim_matches([BAD_BYTE, ' '])
}

impl Selector {
    /// Returns the column's index. `entries` are the first rows; `address` is the address column.
    pub(super) fn find(&self, headers: &[Row], entries: &[&Row], address: usize) -> Result<usize> {
        let width = entries.iter().map(|row| row.len()).max().unwrap_or(0);
        let given = |column: usize| {
            entries.iter().filter_map(move |row| row.get(column)).filter(|cell| is_given(cell))
        };
        let is_value = |cell: &&String| (self.is_value)(without_bad_bytes(cell));
        let values = |column: usize| given(column).filter(is_value).count();

        // Check the values too: a `country` column may have names, with the codes elsewhere.
        let position = |name: &&str| {
            headers.iter().rev().find_map(|row| row.iter().position(|cell| letters(cell) == *name))
        };
        let named: Vec<usize> =
            self.headers.iter().filter_map(position).filter(|&column| column < width).collect();
        let is_filled = |&&column: &&usize| values(column) * 2 >= given(column).count().max(1);
        let is_blank = |&&column: &&usize| given(column).next().is_none();
        if let Some(&column) = named.iter().find(is_filled).or_else(|| named.iter().find(is_blank))
        {
            return Ok(column);
        }

        let header_row = headers.iter().rfind(|row| row.len() >= width);
        let is_lookalike = |column: usize| {
            header_row.and_then(|row| row.get(column)).is_some_and(|header| {
                self.lookalikes.iter().any(|word| has_word(header, word))
                    && !letters(header).contains("country")
            })
        };
        let (lookalikes, others): (Vec<_>, Vec<_>) = (address..width)
            .chain(0..address.min(width))
            .filter(|&column| values(column) * 2 >= entries.len().max(1))
            .partition(|&column| is_lookalike(column));
        let by_values = others.first().filter(|_| named.is_empty() || self.has_distinctive_values);
        let partly_filled = || named.iter().find(|&&column| values(column) > 0);
        by_values.or_else(partly_filled).copied().ok_or_else(|| {
            let example = named.first().and_then(|&column| {
                let cell = given(column).find(|cell| !is_value(cell))?;
                Some(format!(
                    ", and column {} has text like {}: use a table with codes like NZ or AS64496",
                    column + 1,
                    quote(cell)
                ))
            });
            let advice = lookalikes.first().map(|column| {
                format!("; if column {} has them, change its header to `country`", column + 1)
            });
            let example = example.or(advice).unwrap_or_default();
            Error::whole(format!("the table has no column of {}{example}", self.contents))
        })
    }
}

/// `us_state_code` and `statecode` have the word `state`. A comment's "United States" does not.
fn has_word(header: &str, word: &str) -> bool {
    let mut parts = header.split(|character: char| !character.is_ascii_alphabetic());
    letters(header).starts_with(word) || parts.any(|part| letters(part).ends_with(word))
}

fn letters(header: &str) -> String {
    header.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_lowercase()
}
