//! Reads text by line or by byte through a buffer of fixed size, and counts lines.

use std::io::{self, ErrorKind, Read};

use crate::error::{Error, Result};
use crate::options::MAX_ENTRIES;

pub(crate) const MAX_LINE_BYTES: usize = 64 << 10;
/// Four lines per entry. Without this limit, refusing a gigabyte of tiny comments takes 30 s.
const MAX_LINES: u64 = 4 * MAX_ENTRIES as u64;
/// The longest line and its CRLF.
const LOOKAHEAD: usize = MAX_LINE_BYTES + 2;

pub(crate) struct Scanner<'a> {
    input: Box<dyn Read + 'a>,
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    exhausted: bool,
    /// Whether the line that was read last had no line ending.
    pub lacks_last_ending: bool,
    line: u64,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(input: Box<dyn Read + 'a>) -> Self {
        let buffer = vec![0; 4 * LOOKAHEAD].into();
        Self {
            input,
            buffer,
            start: 0,
            end: 0,
            exhausted: false,
            lacks_last_ending: false,
            line: 1,
        }
    }

    /// The line that the next byte is on.
    pub(crate) fn line(&self) -> u64 {
        self.line
    }

    /// Returns unread bytes without consuming them: at least `LOOKAHEAD`, or all that remain.
    #[inline]
    pub(crate) fn peek(&mut self) -> io::Result<&[u8]> {
        if self.end - self.start < LOOKAHEAD && !self.exhausted {
            self.refill()?;
        }
        Ok(&self.buffer[self.start..self.end])
    }

    #[cold]
    fn refill(&mut self) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        // Fill well past the lookahead, so that the copy above stays rare even with short reads.
        while self.end < 3 * LOOKAHEAD && !self.exhausted {
            match self.input.read(&mut self.buffer[self.end..]) {
                Ok(0) => self.exhausted = true,
                Ok(count) => self.end += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Consumes one line that `peek` has returned. `length` includes the line ending.
    #[inline]
    pub(crate) fn skip_line(&mut self, length: usize) {
        self.start += length;
        self.line += 1;
    }

    /// Skips empty lines in bulk, so that even a gigabyte of them is refused quickly as too large.
    pub(crate) fn skip_empty_lines(&mut self) -> io::Result<()> {
        loop {
            let count = self.peek()?.iter().take_while(|&&byte| byte == b'\n').count();
            if count == 0 {
                return Ok(());
            }
            self.start += count;
            self.line += count as u64;
        }
    }

    /// The next line's number and text. Lines end in LF, CRLF or CR.
    pub(crate) fn next_line(&mut self) -> Result<Option<(u64, &[u8])>> {
        self.skip_empty_lines()?;
        let (number, ahead) = (self.line, self.peek()?);
        if ahead.is_empty() {
            return Ok(None);
        }
        if number > MAX_LINES {
            let cause = format!("there are more lines than the limit of {MAX_LINES}");
            return Err(Error::whole(cause));
        }
        let length = first_line(ahead).len();
        if length > MAX_LINE_BYTES {
            return Err(Error::at(number, "the line is longer than the limit of 64 KiB"));
        }
        let ending = match ahead[length..] {
            [] => 0,
            [b'\r', b'\n', ..] => 2,
            _ => 1,
        };
        let start = self.start;
        self.lacks_last_ending = ending == 0;
        self.skip_line(length + ending);
        Ok(Some((number, &self.buffer[start..start + length])))
    }

    /// The next byte, with every kind of line ending as one LF.
    #[inline]
    pub(crate) fn next_byte(&mut self) -> io::Result<Option<u8>> {
        match *self.peek()? {
            [] => return Ok(None),
            [b'\r', b'\n', ..] => self.skip_line(2),
            [b'\r' | b'\n', ..] => self.skip_line(1),
            [byte, ..] => {
                self.start += 1;
                return Ok(Some(byte));
            }
        }
        Ok(Some(b'\n'))
    }
}

pub(crate) fn first_line(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len())]
}
