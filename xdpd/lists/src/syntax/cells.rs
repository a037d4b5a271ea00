//! Splits CSV text into cells.

use csv::{ByteRecord, ReaderBuilder};

use crate::Block;

pub(crate) const DELIMITERS: [u8; 5] = *b",;\t| ";

pub(crate) type Row = Vec<String>;

pub(crate) fn dialect(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

/// Returns a record's trimmed cells. If the delimiter is a space, a run of spaces counts as one.
pub(crate) fn cells(record: &ByteRecord, delimiter: u8) -> Vec<&str> {
    let cells = record.iter().map(|cell| str::from_utf8(cell).unwrap_or("").trim_ascii());
    cells.filter(|cell| delimiter != b' ' || !cell.is_empty()).collect()
}

pub(crate) fn split(text: &str, delimiter: u8) -> Vec<Row> {
    let records = dialect(delimiter).from_reader(text.as_bytes()).into_byte_records();
    let owned =
        |record: ByteRecord| cells(&record, delimiter).into_iter().map(Into::into).collect();
    records.map_while(Result::ok).map(owned).collect()
}

pub(crate) fn first_address(cells: &[impl AsRef<str>]) -> Option<usize> {
    cells.iter().position(|cell| cell.as_ref().len() > 2 && Block::parse(cell.as_ref()).is_ok())
}

/// Returns the number, from 1, of the first column that holds an address. Tries each delimiter.
pub(crate) fn address_column(line: &str) -> Option<usize> {
    let with = |&delimiter: &u8| first_address(split(line, delimiter).first()?);
    DELIMITERS[..4].iter().find_map(with).map(|position| position + 1)
}
