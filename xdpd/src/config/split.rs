//! Splits the long `entries` of a set off a config file, so that they are parsed a piece at a time.
//!
//! The TOML parser keeps every token of a file, and then builds a tree of it. For an export with a
//! large set, that can take 30 times the file's size in memory. The lexer alone takes none.

use std::borrow::Cow;

use toml_parser::lexer::TokenKind;

const ENTRIES_PER_PIECE: usize = 1024;
/// An array with a longer header and key is not split, because each piece has to repeat them.
const MAX_KEY_BYTES: usize = 1024;

pub struct Split<'a> {
    /// The file with spaces in place of the pieces, so that offsets are the same as in the file.
    /// Each set keeps its first entries here.
    pub outline: Cow<'a, str>,
    pub pieces: Vec<Piece<'a>>,
}

/// Up to `ENTRIES_PER_PIECE` further entries of one set.
pub struct Piece<'a> {
    /// For items of an array: the header of its table, and its key up to the opening bracket.
    /// `None` for whole `[[sets.NAME.entries]]` tables.
    array: Option<(&'a str, &'a str)>,
    body: &'a str,
    offset: usize,
}

impl Piece<'_> {
    /// A TOML document that has this set and only these entries.
    pub fn document(&self) -> Cow<'_, str> {
        match self.array {
            Some((header, key)) => format!("{header}\n{key}{}]", self.body).into(),
            None => self.body.into(),
        }
    }

    pub fn offset_in_file(&self, offset_in_document: usize) -> usize {
        let added = self.array.map_or(0, |(header, key)| header.len() + 1 + key.len());
        self.offset + offset_in_document.saturating_sub(added)
    }
}

/// Never fails. A mistake in the text shows when the outline or a piece is parsed.
pub fn split(text: &str) -> Split<'_> {
    let mut splitter =
        Splitter { text, array: None, entries: 0, piece_start: None, pieces: Vec::new() };
    // A statement is a table's header, or a key with its value.
    let (mut statement, mut header, mut depth) = (None, "", 0_usize);
    for token in toml_parser::Source::new(text).lex() {
        let (kind, start, end) = (token.kind(), token.span().start(), token.span().end());
        match kind {
            TokenKind::Newline if depth == 0 => statement = None,
            TokenKind::Newline | TokenKind::Whitespace | TokenKind::Comment => {}
            _ => statement = statement.or(Some(start)),
        }
        let Some(statement_start) = statement else { continue };
        let so_far = &text[statement_start..end];
        match kind {
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                // An array among `[[sets.NAME.entries]]` tables is a mistake, and stays with them.
                let may_start = depth == 0
                    && !header.starts_with("[[")
                    && header.len() + so_far.len() <= MAX_KEY_BYTES;
                if may_start && kind == TokenKind::LeftSquareBracket && names_entries(so_far) {
                    splitter.array = Some((header, so_far));
                }
                depth += 1;
            }
            TokenKind::Comma if depth == 1 && splitter.array.is_some() => splitter.next_entry(end),
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket if depth > 1 => depth -= 1,
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket if depth == 1 => {
                depth = 0;
                if splitter.array.is_some() {
                    splitter.finish(start);
                } else if so_far.starts_with('[') {
                    if so_far == header && header.starts_with("[[") && names_entries(header) {
                        splitter.next_entry(statement_start);
                    } else {
                        splitter.finish(statement_start);
                    }
                    header = so_far;
                }
                // Anything else on this line is a mistake, and must not join this statement.
                statement = None;
            }
            _ => {}
        }
    }
    // The end of an array that is never closed stays in the outline, where the parser refuses it.
    if splitter.array.is_none() {
        splitter.finish(text.len());
    }
    let mut outline = Cow::from(text);
    for Piece { offset, body, .. } in &splitter.pieces {
        outline.to_mut().replace_range(*offset..offset + body.len(), &" ".repeat(body.len()));
    }
    Split { outline, pieces: splitter.pieces }
}

/// Recognises `entries = [`, `sets.NAME.entries = [` and `[[sets.NAME.entries]]`.
fn names_entries(statement: &str) -> bool {
    let key = statement.trim_end_matches([' ', '\t', '=', '[', ']']);
    key.strip_suffix("entries").is_some_and(|parent| parent.is_empty() || parent.ends_with('.'))
}

/// Counts the entries of the current set, and cuts them into pieces.
struct Splitter<'a> {
    text: &'a str,
    array: Option<(&'a str, &'a str)>,
    entries: usize,
    piece_start: Option<usize>,
    pieces: Vec<Piece<'a>>,
}

impl Splitter<'_> {
    fn next_entry(&mut self, offset: usize) {
        self.entries += 1;
        if self.entries.is_multiple_of(ENTRIES_PER_PIECE) {
            self.end_piece(offset);
            self.piece_start = Some(offset);
        }
    }

    fn finish(&mut self, offset: usize) {
        self.end_piece(offset);
        (self.array, self.entries) = (None, 0);
    }

    fn end_piece(&mut self, end: usize) {
        if let Some(offset) = self.piece_start.take() {
            self.pieces.push(Piece { array: self.array, body: &self.text[offset..end], offset });
        }
    }
}
