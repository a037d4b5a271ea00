//! Puts a file name and a line number on an error.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use xdpd_policy::FileLayer;
use xdpd_policy::error::{Error, Kind, one_line};

use super::split::{Piece, split};

/// Locates an error of the TOML parser, which was given all of `text` or only one `piece` of it.
pub fn of_syntax(path: &Path, text: &str, piece: Option<&Piece>, error: &toml::de::Error) -> Error {
    let in_file = |offset| piece.map_or(offset, |piece| piece.offset_in_file(offset));
    let offset = error.span().map(|span| in_file(span.start));
    let line = offset.and_then(|offset| text.lines().nth(line_number(text, offset) - 1));
    // Hide URLs: the parser quotes a value of the wrong type, and a URL may hold a token.
    let is_url = |part: &str| part.contains("://") && !part.contains(' ');
    let parts =
        error.message().trim().split('"').map(|part| if is_url(part) { "..." } else { part });
    let mut message = one_line(&parts.collect::<Vec<_>>().join("\""));
    let twin =
        line.filter(|text| message.contains("duplicate key") && text.trim().starts_with('['));
    if let Some(first) =
        twin.and_then(|twin| text.lines().position(|other| other.trim() == twin.trim()))
        && offset.is_some_and(|offset| first + 1 < line_number(text, offset))
    {
        message += &format!("; keep one. The other is on line {}", first + 1);
    } else if line.is_some_and(|line| line.contains(['“', '”', '‘', '’'])) {
        message += "; this line has curly quotes, and TOML needs straight ones";
    } else if line.is_some_and(|line| line.contains('\u{A0}')) {
        message += "; this line has a no-break space, and TOML needs a plain one";
    } else if line.is_some_and(|line| line.contains('\r')) {
        message += "; lines must end in LF or CRLF, not in CR alone";
    }
    with_position(Error::new(Kind::Invalid, message), path, text, offset)
}

/// Which rule to point at, if several have the same name.
#[derive(Clone, Copy)]
pub enum Which {
    First,
    Last,
}

/// Locates an error by the key path in its `place`. If the file lacks that path, it gets no line.
pub fn of_place(path: &Path, text: &str, error: Error) -> Error {
    let offset = offset_of(text, &error.place, Which::Last);
    with_position(error, path, text, offset)
}

/// Returns the file's name and the line of the key path `keys`.
pub fn position((path, text): (&Path, &str), keys: &[&str], which: Which) -> String {
    describe(path, text, offset_of(text, keys, which))
}

fn offset_of(text: &str, keys: &[impl AsRef<str>], which: Which) -> Option<usize> {
    let outline = split(text).outline;
    let root = DeValue::Table(DeTable::parse(&outline).ok()?.into_inner());
    let (mut offset, mut parent) = (None, &root);
    for (depth, key) in keys.iter().enumerate() {
        let Some(value) = child(parent, key.as_ref(), which) else {
            // Only the last key may be missing, as when a required one was left out.
            let is_section = matches!(keys[0].as_ref(), "fleet" | "api");
            return offset.filter(|_| depth > 1 || is_section);
        };
        (offset, parent) = (Some(value.span().start), value.get_ref());
    }
    offset
}

/// Looks up `key` in a table. In an array, finds the table whose `name` is `key`.
fn child<'a, 'i>(
    parent: &'a DeValue<'i>,
    key: &str,
    which: Which,
) -> Option<&'a Spanned<DeValue<'i>>> {
    let is_named = |item: &&Spanned<DeValue<'_>>| {
        item.get_ref().get("name").and_then(|name| name.get_ref().as_str()) == Some(key)
    };
    match (parent.as_array(), which) {
        (Some(items), Which::First) => items.iter().find(is_named),
        (Some(items), Which::Last) => items.iter().rfind(is_named),
        (None, _) => parent.get(key),
    }
}

fn with_position(error: Error, path: &Path, text: &str, offset: Option<usize>) -> Error {
    let kind = if error.kind == Kind::Exhausted { error.kind } else { Kind::Invalid };
    Error::new(kind, error.message).prefixed(describe(path, text, offset))
}

fn describe(path: &Path, text: &str, offset: Option<usize>) -> String {
    let line = offset.map(|offset| format!(": line {}", line_number(text, offset)));
    one_line(&path.display().to_string()) + &line.unwrap_or_default()
}

fn line_number(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// Adds the name of the file or drop-in that an error is about, and the line.
pub fn of_parts(file: &FileLayer, error: Error) -> Error {
    let found = file.parts().find_map(|(path, text)| {
        Some((path, text, Some(offset_of(text, &error.place, Which::Last)?)))
    });
    let (path, text, offset) = found.unwrap_or((&file.path, &file.text, None));
    with_position(error, path, text, offset)
}

/// Like [`of_parts`], but the error keeps its kind.
pub fn locate(file: &FileLayer, error: Error) -> Error {
    Error { kind: error.kind, ..of_parts(file, error) }
}
