//! Prints tables and JSON. Text from the daemon or from a file can never control the terminal.

use std::io::{self, BufWriter, Write};

use clap::ValueEnum;
use serde::Serialize;
pub use xdpd_policy::error::one_line as plain;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Text,
    Json,
}

impl Output {
    pub fn is_json(self) -> bool {
        self == Self::Json
    }

    /// Prints one line of JSON.
    pub fn json(self, value: &impl Serialize) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        serde_json::to_writer(&mut out, value)?;
        writeln!(out).and_then(|()| out.flush())
    }

    /// Prints the value as JSON, or else the string that `text` makes of it.
    pub fn show<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) -> io::Result<()> {
        match self {
            Self::Json => self.json(value),
            Self::Text => io::stdout().write_all(text(value).as_bytes()),
        }
    }
}

/// Escapes the control characters in each line, and ends it with a newline.
pub fn plain_lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| plain(line.as_ref()) + "\n").collect()
}

/// Prints a line on standard error.
pub fn complain(label: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{label}: {}", plain(message));
}

/// Converts each argument to a string, to make a row for [`table`].
macro_rules! row {
    ($($cell:expr),+ $(,)?) => {
        vec![$($cell.to_string()),+]
    };
}

pub(crate) use row;

/// Columns that hold only numbers are aligned to the right. An empty cell shows as a dash.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let clean = |cell: String| if cell.is_empty() { "-".into() } else { plain(&cell) };
    let rows: Vec<Vec<String>> =
        rows.into_iter().map(|row| row.into_iter().map(clean).collect()).collect();
    let columns = header.iter().enumerate().map(|(column, title)| {
        let cells = || rows.iter().map(move |row| &row[column]);
        let width = cells().map(|cell| cell.chars().count()).fold(title.len(), usize::max);
        let mut filled = cells().filter(|cell| *cell != "-").peekable();
        (width, filled.peek().is_some() && filled.all(|cell| is_amount(cell)))
    });
    let columns: Vec<(usize, bool)> = columns.collect();
    let header: Vec<String> = header.iter().map(ToString::to_string).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&columns).map(|(cell, &(width, is_number))| {
            if is_number { format!("{cell:>width$}  ") } else { format!("{cell:<width$}  ") }
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    std::iter::once(&header).chain(&rows).map(line).collect()
}

/// Whether a cell is a number, which may be abbreviated or a percentage.
fn is_amount(cell: &str) -> bool {
    cell.strip_suffix(['k', 'M', 'G', 'T', '%']).unwrap_or(cell).parse::<f64>().is_ok()
}

/// A table under a title, or nothing if it has no rows.
pub fn section(title: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        String::new()
    } else {
        format!("{title}\n{}\n", table(header, rows))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_align_right_and_text_left() {
        let text =
            table(&["NAME", "PACKETS", "NOTE"], [row!["a", 5, ""], row!["longer", 12345678, "x"]]);
        assert_eq!(text, "NAME     PACKETS  NOTE\na              5  -\nlonger  12345678  x\n");
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(table(&["A"], [row!["\x1b[2J\nb"]]), "A\n\\u{1b}[2J\\nb\n");
    }
}
