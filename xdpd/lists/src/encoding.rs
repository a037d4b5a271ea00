//! Text as Windows and spreadsheets save it.

use std::io::{self, Cursor, Read};

use crate::block::DASHES;

#[derive(Clone, Copy)]
pub(crate) enum ByteOrder {
    Little,
    Big,
}

pub(crate) enum Encoding {
    /// Or any other superset of ASCII.
    Utf8,
    Utf16(ByteOrder),
}

impl Encoding {
    /// The encoding that a file's first bytes show, and the length of its byte-order mark.
    pub(crate) fn detect(head: &[u8]) -> Result<(Self, usize), &'static str> {
        Ok(match head {
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
                return Err("the text is UTF-32: save it as UTF-8");
            }
            [0xef, 0xbb, 0xbf, ..] => (Self::Utf8, 3),
            [0xff, 0xfe, ..] => (Self::Utf16(ByteOrder::Little), 2),
            [0xfe, 0xff, ..] => (Self::Utf16(ByteOrder::Big), 2),
            [1..=0x7f, 0, 1..=0xff, 0, ..] => (Self::Utf16(ByteOrder::Little), 0),
            [0, 1..=0x7f, 0, 1..=0xff, ..] => (Self::Utf16(ByteOrder::Big), 0),
            _ => (Self::Utf8, 0),
        })
    }
}

impl ByteOrder {
    fn unit(self, pair: [u8; 2]) -> u16 {
        match self {
            Self::Little => u16::from_le_bytes(pair),
            Self::Big => u16::from_be_bytes(pair),
        }
    }

    fn decode(self, pairs: &[[u8; 2]]) -> impl Iterator<Item = Option<char>> {
        char::decode_utf16(pairs.iter().map(move |&pair| self.unit(pair))).map(Result::ok)
    }
}

const CUT_OFF_UTF16: &str = "the UTF-16 text ends in the middle of a character";

/// Decodes a whole small file: UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    let refuse = |before: &[u8], cause: &str| {
        let line = 1 + memchr::memchr_iter(b'\n', before).count();
        format!("line {line}: {cause}: save the file as UTF-8")
    };
    let (encoding, bom_length) = Encoding::detect(bytes)?;
    let bytes = &bytes[bom_length..];
    let Encoding::Utf16(order) = encoding else {
        return str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let (before, bad) = bytes.split_at(error.valid_up_to());
            refuse(before, &format!("byte {:#04x} is not UTF-8 (Latin-1, perhaps)", bad[0]))
        });
    };
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for c in order.decode(pairs) {
        text.push(c.ok_or_else(|| refuse(text.as_bytes(), "the text is not valid UTF-16"))?);
    }
    if odd_byte.is_empty() { Ok(text) } else { Err(refuse(text.as_bytes(), CUT_OFF_UTF16)) }
}

/// Turns UTF-16 into UTF-8 as it is read.
pub(crate) struct Utf16Reader<R> {
    inner: R,
    order: ByteOrder,
    undecoded: Vec<u8>,
    decoded: Cursor<String>,
}

impl<R: Read> Utf16Reader<R> {
    const CHUNK_BYTES: u64 = 32 << 10;

    pub(crate) fn new(inner: R, order: ByteOrder) -> Self {
        Self { inner, order, undecoded: Vec::new(), decoded: Cursor::default() }
    }

    fn decode_chunk(&mut self) -> io::Result<()> {
        let count = (&mut self.inner).take(Self::CHUNK_BYTES).read_to_end(&mut self.undecoded)?;
        let (mut pairs, odd_byte) = self.undecoded.as_chunks();
        if !odd_byte.is_empty() {
            return Err(io::Error::other(CUT_OFF_UTF16));
        }
        // The first half of a surrogate pair waits for the next chunk.
        if let Some((&last, rest)) = pairs.split_last()
            && count as u64 == Self::CHUNK_BYTES
            && (0xd800..0xdc00).contains(&self.order.unit(last))
        {
            pairs = rest;
        }
        let chars = self.order.decode(pairs).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER));
        self.decoded = Cursor::new(chars.collect());
        let used = pairs.len() * 2;
        self.undecoded.drain(..used);
        Ok(())
    }
}

impl<R: Read> Read for Utf16Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.position() == self.decoded.get_ref().len() as u64 {
            self.decode_chunk()?;
        }
        self.decoded.read(buffer)
    }
}

/// A trimmed line with plain dashes, spaces and quotes. Bytes that are not UTF-8 are taken as
/// Windows-1252, which is exact for the punctuation that matters here.
pub(crate) fn plain_line<'a>(line: &'a [u8], scratch: &'a mut String) -> &'a str {
    let text = match str::from_utf8(line) {
        Ok(text) if text.is_ascii() => text,
        _ => {
            scratch.clear();
            for chunk in line.utf8_chunks() {
                let legacy = chunk.invalid().iter().map(|&byte| match byte {
                    0x96 | 0x97 => '-',
                    0x93 | 0x94 => '"',
                    _ => char::from(byte),
                });
                scratch.extend(chunk.valid().chars().chain(legacy).filter_map(plain_char));
            }
            scratch
        }
    };
    // DOS tools end a file with Ctrl-Z.
    text.trim_ascii().trim_end_matches('\x1a')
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
