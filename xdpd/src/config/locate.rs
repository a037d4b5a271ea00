//! Puts a file name and a line number on an error.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use xdpd_policy::FileLayer;
use xdpd_policy::error::{Error, Kind, one_line};

/// For an error of the TOML reader, which knows its own position.
pub fn of_syntax(path: &Path, text: &str, error: &toml::de::Error) -> Error {
    let offset = error.span().map(|span| span.start);
    let line = offset.and_then(|offset| text.lines().nth(line_number(text, offset) - 1));
    let mut message = one_line(error.message().trim());
    if line.is_some_and(|line| line.contains(['“', '”', '‘', '’'])) {
        message += "; this line has curly quotes, and TOML needs straight ones";
    } else if line.is_some_and(|line| line.contains('\u{A0}')) {
        message += "; this line has a no-break space, and TOML needs a plain one";
    } else if line.is_some_and(|line| line.contains('\r')) {
        message += "; lines must end in LF or CRLF, not in CR alone";
    }
    with_position(Error::new(Kind::Invalid, message), path, text, offset)
}

/// For an error that names its place. One that is not about the file is left without a line.
pub fn of_place(path: &Path, text: &str, error: Error) -> Error {
    let root = DeTable::parse(text).ok().map(|root| DeValue::Table(root.into_inner()));
    let mut offset = None;
    let mut parent = root.as_ref();
    for (depth, key) in error.place.iter().enumerate() {
        let Some(value) = parent.and_then(|parent| child(parent, key)) else {
            // Only the last key may be missing, as when a required one was left out.
            offset = offset.filter(|_| depth > 1);
            break;
        };
        offset = Some(value.span().start);
        parent = Some(value.get_ref());
    }
    with_position(error, path, text, offset)
}

/// In a list of tables, the last one with that name: of two, the second is the mistake.
fn child<'a, 'i>(parent: &'a DeValue<'i>, key: &str) -> Option<&'a Spanned<DeValue<'i>>> {
    let is_named = |item: &&Spanned<DeValue<'_>>| {
        item.get_ref().get("name").and_then(|name| name.get_ref().as_str()) == Some(key)
    };
    match parent.as_array() {
        Some(items) => items.iter().rfind(is_named),
        None => parent.get(key),
    }
}

fn with_position(error: Error, path: &Path, text: &str, offset: Option<usize>) -> Error {
    let path = one_line(&path.display().to_string());
    let kind = if error.kind == Kind::Exhausted { error.kind } else { Kind::Invalid };
    let error = Error::new(kind, error.message);
    match offset {
        Some(offset) => error.prefixed(format!("{path}: line {}", line_number(text, offset))),
        None => error.prefixed(path),
    }
}

fn line_number(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// Adds the file's name, and the line if the error is about something in it.
pub fn locate(file: &FileLayer, error: Error) -> Error {
    Error { kind: error.kind, ..of_place(&file.path, &file.text, error) }
}
