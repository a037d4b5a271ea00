//! Splits a row into its comment and its words, whichever separator it uses.

use crate::values::address;

/// Whether a whole line is a comment, even one that a spreadsheet quoted, or a Markdown fence.
pub(crate) fn is_comment(line: &str) -> bool {
    let text = line.trim_start_matches('"');
    text.starts_with(['#', ';'])
        || text.starts_with("//")
        || (text.starts_with("```") && !text.contains(['.', ':']))
}

/// Returns the row without its trailing comment, and whether a quoted cell is still open.
pub(crate) fn strip_comment(line: &str) -> (&str, bool) {
    let bytes = line.as_bytes();
    let mut quoted = false;
    let mut previous = b',';
    for (index, &byte) in bytes.iter().enumerate() {
        let starts_comment = match byte {
            b'"' => {
                // A quote in the middle of a cell is just a character.
                quoted = !quoted && (previous == b'"' || ends_cell(previous) || previous == b' ');
                false
            }
            _ if quoted => false,
            b'#' => true,
            b'/' => bytes.get(index + 1) == Some(&b'/') && previous != b':',
            // `;` may also separate cells. ` ;` starts a comment unless an address follows.
            b';' => previous.is_ascii_whitespace() && !is_address_cell(&line[index + 1..]),
            _ => false,
        };
        if starts_comment {
            return (line[..index].trim_ascii_end(), false);
        }
        previous = byte;
    }
    (line, quoted)
}

fn is_address_cell(rest: &str) -> bool {
    let cell = rest.split(';').next().unwrap_or(rest);
    address::parse(cell.trim_matches([' ', '\t', '"'])).is_some()
}

fn ends_cell(byte: u8) -> bool {
    matches!(byte, b',' | b';' | b'\t' | b'|')
}

fn ends_word(byte: u8) -> bool {
    ends_cell(byte) || matches!(byte, b' ' | b'"' | b'\'')
}

#[derive(Clone, Copy)]
pub(crate) struct Word<'a> {
    pub text: &'a str,
    /// Whether a cell separator (`,`, `;`, `|` or a tab) comes before this word.
    pub starts_cell: bool,
}

/// The words of a row. `first - last` and `network / length` are one word each.
#[derive(Clone)]
pub(crate) struct Words<'a>(pub &'a str);

impl<'a> Iterator for Words<'a> {
    type Item = Word<'a>;

    fn next(&mut self) -> Option<Word<'a>> {
        let (gap, rest) = self.0.split_at(self.0.bytes().position(|byte| !ends_word(byte))?);
        let mut length = word_length(rest);
        while let Some(more) = continuation(&rest[..length], &rest[length..]) {
            length += more;
        }
        let (text, rest) = rest.split_at(length);
        self.0 = rest;
        Some(Word { text, starts_cell: gap.bytes().any(ends_cell) })
    }
}

fn word_length(text: &str) -> usize {
    text.bytes().position(ends_word).unwrap_or(text.len())
}

/// How many bytes of `rest` continue `word`, like ` - 192.0.2.9` or ` / 24` but not ` - remark`.
fn continuation(word: &str, rest: &str) -> Option<usize> {
    let next = rest.trim_ascii_start();
    let is_value = |text: &str| {
        let text = &text[..word_length(text)];
        address::is_number(text) || address::may_be_typo(text)
    };
    let continues = match next.as_bytes().first()? {
        _ if word.ends_with(['-', '/']) => is_value(next),
        b'/' => {
            let after = next[1..].trim_ascii_start();
            after.is_empty() || after.starts_with(|c: char| c.is_ascii_digit())
        }
        b'-' => {
            // After a tab, a lone dash is an empty cell.
            let after = next[1..].trim_ascii_start();
            let is_end = address::has_address_shape(&after[..word_length(after)]);
            is_end || (rest.starts_with(' ') && (after.is_empty() || is_value(after)))
        }
        _ => false,
    };
    continues.then(|| rest.len() - next.len() + word_length(next))
}
