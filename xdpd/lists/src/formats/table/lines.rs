//! Feeds the CSV reader normalised lines: UTF-8, ending in LF, comments blanked, size limited.

use std::io::{self, Cursor, Read};

use crate::error::{Error, Result};
use crate::input::encoding::{plain_cells, refuse_binary};
use crate::input::scanner::Scanner;

const MAX_RECORD_BYTES: usize = 1 << 20;
pub(super) const HEAD_LINES: usize = 1000;

/// Returns the first lines without consuming them.
pub(super) fn head(scanner: &mut Scanner) -> Result<Vec<String>> {
    let (first_line, ahead) = (scanner.line(), scanner.peek()?.to_vec());
    let (mut copy, mut scratch) = (Scanner::new(Box::new(&ahead[..])), String::new());
    let mut lines = Vec::new();
    // A line that fails here is reported later, when the table is read.
    while let Ok(Some((number, line))) = copy.next_line()
        && lines.len() < HEAD_LINES
    {
        let line = plain_cells(line, &mut scratch);
        refuse_binary(first_line + number - 1, line)?;
        lines.resize((number as usize - 1).min(HEAD_LINES), String::new());
        lines.push(line.into());
    }
    Ok(lines)
}

pub(super) struct Lines<'a, 'b> {
    scanner: &'a mut Scanner<'b>,
    delimiter: u8,
    scratch: String,
    /// The line that the CSV reader is consuming.
    line: Cursor<Vec<u8>>,
    /// The first line of the record that is being read, and its size so far.
    record: Option<(u64, usize)>,
}

impl<'a, 'b> Lines<'a, 'b> {
    pub(super) fn new(scanner: &'a mut Scanner<'b>, delimiter: u8) -> Self {
        let (scratch, line) = Default::default();
        Self { scanner, delimiter, scratch, line, record: None }
    }

    /// Marks the end of a record, and returns the line on which that record began.
    pub(super) fn end_record(&mut self) -> u64 {
        self.record.take().map_or(self.scanner.line(), |(start, _)| start)
    }

    fn advance(&mut self) -> Result {
        let Some((number, line)) = self.scanner.next_line()? else { return Ok(()) };
        let mut line = plain_cells(line, &mut self.scratch);
        refuse_binary(number, line)?;
        // Inside a quoted cell nothing is a comment.
        if self.record.is_none() && is_comment(line, self.delimiter) {
            line = "";
        }
        if let Some((start, size)) = &mut self.record {
            *size += line.len() + 1;
            if *size > MAX_RECORD_BYTES {
                return Err(Error::at(*start, "a quote opens here and is not closed within 1 MiB"));
            }
        } else if !line.is_empty() {
            self.record = Some((number, line.len()));
        }
        self.line = Cursor::new([line.as_bytes(), b"\n"].concat());
        Ok(())
    }
}

pub(super) fn is_comment(line: &str, delimiter: u8) -> bool {
    let line = line.trim_ascii_start();
    line.starts_with('#') || line.starts_with("//") || line.starts_with(';') && delimiter != b';'
}

impl Read for Lines<'_, '_> {
    /// Never gives more than one line, so that the CSV reader cannot run ahead of its record.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.position() == self.line.get_ref().len() as u64 {
            self.advance().map_err(io::Error::other)?;
        }
        self.line.read(buffer)
    }
}

pub(super) fn cause(error: csv::Error) -> Error {
    let message = error.to_string();
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause.downcast().unwrap_or_else(Error::from),
        _ => Error::whole(message),
    }
}
