//! Tells the kinds of list apart by their first line that is not a comment.

use crate::encoding::plain_line;
use crate::error::Error;
use crate::scanner::{Scanner, first_line};
use crate::{address, columns};

pub(crate) enum Kind {
    Rows,
    Ipset,
    Nft,
    Json,
    /// HTML or XML: what a server sends in place of the list.
    Markup,
}

/// Consumes only the blank lines and comments at the top.
pub(crate) fn detect(scanner: &mut Scanner) -> Result<Kind, Error> {
    let mut scratch = String::new();
    loop {
        scanner.skip_empty_lines()?;
        let ahead = scanner.peek()?;
        let line = plain_line(first_line(ahead), &mut scratch);
        if !line.is_empty() && !columns::is_comment(line) {
            return Ok(if is_json(ahead) { Kind::Json } else { kind_of(line) });
        }
        if scanner.next_line()?.is_none() {
            return Ok(Kind::Rows);
        }
    }
}

/// A title in brackets is not an array.
fn is_json(ahead: &[u8]) -> bool {
    match ahead.trim_ascii_start() {
        [b'{', ..] => true,
        [b'[', rest @ ..] => {
            let rest = rest.trim_ascii_start();
            rest.starts_with(b"null") || !rest.first().is_some_and(u8::is_ascii_alphabetic)
        }
        _ => false,
    }
}

fn kind_of(line: &str) -> Kind {
    let mut words = line.strip_prefix("ipset ").unwrap_or(line).split_ascii_whitespace();
    match std::array::from_fn::<_, 3, _>(|_| words.next().unwrap_or("")) {
        [first, ..] if first.starts_with('<') => Kind::Markup,
        ["create" | "-N", _, kind] if kind.contains(':') => Kind::Ipset,
        ["add" | "-A", _, entry] if address::may_be_typo(entry) => Kind::Ipset,
        ["add" | "create" | "flush" | "delete", "element" | "set" | "table" | "ruleset", _] => {
            Kind::Nft
        }
        ["flush", _, ""] => Kind::Ipset,
        ["table", "ip" | "ip6" | "inet" | "netdev" | "bridge", _] => Kind::Nft,
        ["table" | "set", ..] if line.contains('{') => Kind::Nft,
        ["define" | "elements", ..] if line.contains('=') => Kind::Nft,
        _ => Kind::Rows,
    }
}

/// For a page that some text precedes, such as response headers or a script's warning.
pub(crate) fn has_html_tag(line: &str) -> bool {
    const TAGS: [&str; 7] = ["!doctype", "html", "head", "body", "title", "/body", "/html"];
    line.split('<').skip(1).any(|rest| {
        let name = rest.split([' ', '>']).next().unwrap_or(rest);
        TAGS.iter().any(|tag| tag.eq_ignore_ascii_case(name))
    })
}
