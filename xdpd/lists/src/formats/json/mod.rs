//! Reads JSON and JSON Lines as a stream, without building a tree.

mod non_addresses;
mod walker;

use std::cell::Cell;
use std::io;

use crate::collector::Collector;
use crate::error::{Error, Result};
use crate::input::scanner::Scanner;
use walker::{Progress, Walker};

const MAX_VALUE_BYTES: usize = 1 << 20;

pub(crate) fn read(
    scanner: &mut Scanner,
    field: Option<&str>,
    collector: &mut Collector,
) -> Result {
    let progress = Progress { line: Cell::new(scanner.line()), ..Progress::default() };
    let lines_before = scanner.line() - 1;
    let mut walker = Walker::new(collector, field, &progress);
    let mut parser =
        serde_json::Deserializer::from_reader(ByteReader { scanner, progress: &progress });
    let error = loop {
        // `end` fails on trailing data. So a non-I/O error means that another document follows.
        match parser.end() {
            Ok(()) => return walker.finish(),
            Err(error) if error.is_io() => break error,
            Err(_) => {}
        }
        if let Err(error) = walker.document(&mut parser) {
            break error;
        }
    };
    Err(walker.refusal.unwrap_or_else(|| explain(error, lines_before, &progress)))
}

fn explain(error: serde_json::Error, lines_before: u64, progress: &Progress) -> Error {
    if error.is_io() {
        let line = (progress.value_bytes.get() > MAX_VALUE_BYTES).then(|| progress.line.get());
        return Error { line, cause: io::Error::from(error).to_string() };
    }
    if error.is_eof() {
        return Error::at(progress.line.get(), "the JSON is cut off: download it again");
    }
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or(&message);
    let fix = if cause.contains("unicode") { "; save the file as UTF-8" } else { "" };
    let cause = format!("the JSON is not valid at column {}: {cause}{fix}", error.column());
    Error::at(lines_before + error.line() as u64, cause)
}

/// Gives the parser a byte at a time, which keeps the line number exact.
struct ByteReader<'a, 'input> {
    scanner: &'a mut Scanner<'input>,
    progress: &'a Progress,
}

impl io::Read for ByteReader<'_, '_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(slot) = buffer.first_mut() else { return Ok(0) };
        let Some(byte) = self.scanner.next_byte()? else { return Ok(0) };
        *slot = byte;
        if byte != b'\n' {
            self.progress.line.set(self.scanner.line());
        }
        self.progress.value_bytes.update(|bytes| bytes + 1);
        if self.progress.value_bytes.get() > MAX_VALUE_BYTES {
            return Err(io::Error::other("a JSON value is longer than the limit of 1 MiB"));
        }
        Ok(1)
    }
}
