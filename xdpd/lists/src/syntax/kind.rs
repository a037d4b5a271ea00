//! Tells the kinds of list apart by their first line that is not a comment or a heading.

use crate::collector::Collector;
use crate::error::Result;
use crate::input::encoding::plain_line;
use crate::input::scanner::{Scanner, first_line};
use crate::options::{FORMAT_RIR, FORMAT_WORDS};
use crate::syntax::columns::{self, Words};
use crate::values::address;

/// Enough for a title, a few lines about the export, and the column names.
pub(crate) const MAX_HEADING_ROWS: u32 = 5;

#[derive(PartialEq)]
pub(crate) enum Kind {
    Rows,
    Ipset,
    Nft,
    Json,
    /// HTML or XML: what a server sends in place of the list.
    Markup,
    /// A format that is read only on request: its description, and the option to give.
    NeedsFormat(&'static str, &'static str),
}

const REGISTRIES: [&str; 7] = ["afrinic", "apnic", "arin", "iana", "lacnic", "nro", "ripencc"];
const ROUTER_SCRIPT: Kind = Kind::NeedsFormat("a RouterOS script", FORMAT_WORDS);

/// Detects the kind of list. Consumes only the blank lines, comments and headings at the top.
pub(crate) fn detect(scanner: &mut Scanner, collector: &mut Collector) -> Result<Kind> {
    let mut scratch = String::new();
    let mut headings = 0;
    loop {
        scanner.skip_empty_lines()?;
        let ahead = scanner.peek()?;
        let line = plain_line(first_line(ahead), &mut scratch);
        if Words(line).next().is_some() && !columns::is_comment(line) {
            let kind = if is_json(ahead) { Kind::Json } else { kind_of(line) };
            if kind != Kind::Rows || headings == MAX_HEADING_ROWS || !is_heading(line) {
                return Ok(kind);
            }
            headings += 1;
            collector.note_content();
        }
        if scanner.next_line()?.is_none() {
            return Ok(Kind::Rows);
        }
    }
}

/// Whether a row is a title or column names, and cannot be a mistyped entry.
fn is_heading(line: &str) -> bool {
    let row = columns::strip_comment(line).0;
    let mut words = Words(row).map(|word| word.text);
    let (first, second) = (words.next().unwrap_or(""), words.next());
    let is_host_name = second.is_none() && first.trim_matches('.').contains('.');
    let is_numeric = match second {
        Some(second) => address::is_number(first) && second.starts_with(char::is_numeric),
        None => first.starts_with(char::is_numeric),
    };
    !(row.contains('\0')
        || is_host_name
        || is_numeric
        || address::may_be_typo(first)
        || address::mentions_address(line))
}

/// Whether a line starts JSON, nftables or ipset text.
pub(crate) fn opens_structure(line: &str) -> bool {
    line == "["
        || line.starts_with("[\"")
        || line.starts_with("[{")
        || line.starts_with('{')
        || matches!(kind_of(line), Kind::Ipset | Kind::Nft)
}

/// Whether the text starts as JSON. `[Title]` and `[2001:db8::7]` are not arrays.
fn is_json(ahead: &[u8]) -> bool {
    match ahead.trim_ascii_start() {
        [b'{', ..] => true,
        [b'[', rest @ ..] if starts_with_ipv6(rest) => false,
        [b'[', rest @ ..] => {
            let rest = rest.trim_ascii_start();
            rest.starts_with(b"null") || !rest.first().is_some_and(u8::is_ascii_alphabetic)
        }
        _ => false,
    }
}

/// Whether the bytes after a `[` start an IPv6 address, as in `[2001:db8::7]:443`.
fn starts_with_ipv6(bytes: &[u8]) -> bool {
    bytes.iter().find(|byte| !byte.is_ascii_hexdigit()) == Some(&b':')
}

fn kind_of(line: &str) -> Kind {
    let mut words = line.strip_prefix("ipset ").unwrap_or(line).split_ascii_whitespace();
    match std::array::from_fn::<_, 3, _>(|_| words.next().unwrap_or("")) {
        [first, ..] if first.starts_with('<') || has_html_tag(line) && is_heading(line) => {
            Kind::Markup
        }
        [":local" | ":global" | ":do" | ":foreach" | "/ip" | "/ipv6", ..] => ROUTER_SCRIPT,
        ["add", setting, _] if setting.contains('=') => ROUTER_SCRIPT,
        [first, ..] if is_registry_row(first) => {
            Kind::NeedsFormat("a registry's statistics", FORMAT_RIR)
        }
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

/// Whether a line is from an HTML or XML page. A row with an address and a quoted tag is not.
pub(crate) fn is_markup(line: &str) -> bool {
    line.starts_with("<?xml")
        || has_html_tag(line) && (line.starts_with('<') || !address::mentions_address(line))
}

/// Whether a row is a totals row, such as a spreadsheet may end with.
pub(crate) fn is_totals(row: &str) -> bool {
    const LABELS: [&str; 6] = ["total", "totals", "subtotal", "sum", "summe", "gesamt"];
    let is_label = |word: &str| LABELS.iter().any(|label| label.eq_ignore_ascii_case(word));
    Words(row).take(2).any(|word| is_label(word.text.trim_end_matches(':')))
        && !address::mentions_address(row)
}

/// Finds a tag anywhere in a line, since response headers or a warning may come before a page.
pub(crate) fn has_html_tag(line: &str) -> bool {
    const TAGS: [&str; 7] = ["!doctype", "html", "head", "body", "title", "/body", "/html"];
    line.split('<').skip(1).any(|rest| {
        let name = rest.split([' ', '>']).next().unwrap_or(rest);
        TAGS.iter().any(|tag| tag.eq_ignore_ascii_case(name))
    })
}

/// Whether a row is from a registry's statistics. In the header, the registry is the second cell.
pub(crate) fn is_registry_row(row: &str) -> bool {
    let mut cells = row.split('|');
    cells.by_ref().take(2).any(|cell| REGISTRIES.contains(&cell)) && cells.count() >= 3
}
