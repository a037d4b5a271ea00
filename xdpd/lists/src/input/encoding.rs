//! Decodes text as Windows tools and spreadsheets save it.

use std::io::Read;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{BAD_BYTE, Error, Result};
use crate::options::FORMAT_MMDB;
use crate::values::block::DASHES;

/// The no-break space in every Windows and ISO 8859 code page. Text pasted from a web page has it.
const ANSI_NO_BREAK_SPACE: u8 = 0xA0;

/// Recognises UTF-16 without a byte-order mark by its zero bytes. Fails for UTF-32.
pub(crate) fn utf16_without_bom(head: &[u8]) -> Result<Option<&'static Encoding>, &'static str> {
    match head {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            Err("the text is UTF-32: save it as UTF-8")
        }
        [1..=0x7f, 0, 1..=0xff, 0, ..] => Ok(Some(UTF_16LE)),
        [0, 1..=0x7f, 0, 1..=0xff, ..] => Ok(Some(UTF_16BE)),
        _ => Ok(None),
    }
}

/// Turns UTF-16 into UTF-8 as it is read, and leaves other bytes as they are.
pub(crate) fn decode_stream(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

/// Decodes a whole small file: UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, has_errors) = utf16_without_bom(bytes)?.unwrap_or(UTF_8).decode(bytes);
    if has_errors {
        let line = 1 + text.lines().take_while(|line| !line.contains(BAD_BYTE)).count();
        let name = encoding.name();
        return Err(format!("line {line}: the text is not valid {name}: save the file as UTF-8"));
    }
    Ok(text.into_owned())
}

/// Trims a line and makes its dashes, spaces and quotes ASCII. Invalid UTF-8 becomes [`BAD_BYTE`],
/// except for [`ANSI_NO_BREAK_SPACE`], which is a space here just as it is in UTF-8.
pub(crate) fn plain_line<'a>(line: &'a [u8], scratch: &'a mut String) -> &'a str {
    plain_cells(line, scratch).trim_ascii()
}

/// Like [`plain_line`], but keeps a tab at either end, since it marks an empty cell.
pub(crate) fn plain_cells<'a>(line: &'a [u8], scratch: &'a mut String) -> &'a str {
    let text = match str::from_utf8(line) {
        Ok(text) if text.is_ascii() => text,
        _ => {
            scratch.clear();
            for chunk in line.utf8_chunks() {
                scratch.extend(chunk.valid().chars().filter_map(plain_char));
                for &byte in chunk.invalid() {
                    scratch.push(if byte == ANSI_NO_BREAK_SPACE { ' ' } else { BAD_BYTE });
                }
            }
            scratch
        }
    };
    // DOS tools end a file with Ctrl-Z.
    text.trim_matches(' ').trim_end_matches('\x1a')
}

fn plain_char(c: char) -> Option<char> {
    match c {
        '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' => None,
        '\u{201c}' | '\u{201d}' => Some('"'),
        '\t' => Some(c),
        _ if DASHES.contains(&c) => Some('-'),
        _ if c.is_whitespace() => Some(' '),
        _ => Some(c),
    }
}

pub(crate) fn refuse_binary(number: u64, line: &str) -> Result {
    if !line.contains('\0') {
        return Ok(());
    }
    let cause = "the list holds binary data, or text in two encodings: save it as UTF-8";
    Err(Error::at(number, format!("{cause}; for a MaxMind database, use {FORMAT_MMDB}")))
}
