//! Reads lists with one entry per line: plain, commented, CSV and the range formats.

use crate::collector::{Collector, Notice};
use crate::error::{BAD_BYTE, Error, NOT_UTF8, Result, quote};
use crate::formats::hosts::HostsRows;
use crate::input::encoding::{plain_line, refuse_binary};
use crate::input::scanner::Scanner;
use crate::options::FORMAT_RANGES;
use crate::syntax::columns::{Word, Words};
use crate::syntax::{advice, columns, kind};
use crate::values::address;
use crate::values::block::{Flaw, with_netmask_column};
use crate::{Block, Format, Prefix};

/// Why a row gives no entry.
enum Problem<'a> {
    Value(Flaw, &'a str),
    Range(Flaw),
    /// The text that follows the quoted row in the message.
    Row(&'static str),
    AddressNotFirst,
    OpenQuote,
    TwoAddresses(&'a str, &'a str),
}

pub(crate) fn read(scanner: &mut Scanner, format: Format, collector: &mut Collector) -> Result {
    let (mut scratch, mut hosts) = (String::new(), HostsRows::default());
    let start = collector.position();
    loop {
        if format == Format::Auto {
            read_plain_v4(scanner, collector)?;
        }
        let Some((number, line)) = scanner.next_line()? else {
            return hosts.check(collector.position() - start);
        };
        let line = plain_line(line, &mut scratch);
        refuse_binary(number, line)?;
        if columns::is_comment(line) {
            continue;
        }
        match parse_row(line, format) {
            Ok(None) => {}
            Ok(Some(block)) => {
                add_row(number, line, block, &mut hosts, collector)?;
                if scanner.lacks_last_ending && seems_cut_off(block) {
                    let cause = format!(
                        "the list ends in the middle of a line, in what would be {block}: download it again"
                    );
                    return Err(Error::at(number, cause));
                }
            }
            // Fail even with `skip_invalid`, which would load part of each range, or nothing.
            Err(problem @ Problem::TwoAddresses(..)) => {
                return Err(Error::at(number, problem.explain(line)));
            }
            Err(_) if kind::has_html_tag(line) => return collector.web_page(number),
            // Fail, since skipping would load only the entries that have a line to themselves.
            Err(_) if !collector.has_entries && kind::opens_structure(line) => {
                let cause = "JSON, nftables or ipset text starts here: remove the lines above";
                return Err(Error::at(number, cause));
            }
            Err(_) if collector.has_entries && kind::is_totals(line) => {
                collector.note(number, Notice::Totals)
            }
            Err(problem) => collector.reject(number, || problem.explain(line))?,
        }
    }
}

/// Adds a row's entry, and handles the columns that affect it: a host name, a level or an expiry.
fn add_row(
    number: u64,
    line: &str,
    block: Block,
    hosts: &mut HostsRows,
    collector: &mut Collector,
) -> Result {
    let mut words = Words(columns::strip_comment(line).0).map(|word| word.text);
    let [first, second, third] = std::array::from_fn(|_| words.next().unwrap_or(""));
    // `xdpctl set list` prints the prefix, the layer and the expiry.
    let is_listing = matches!(second, "file" | "runtime");
    if !second.is_empty() && !is_listing {
        hosts.observe(number, first, [second, third].into_iter().chain(words));
    }
    // An ipfilter.dat has a level in its second column, and above 127 it means "allowed".
    if first.contains('-') && second.parse::<u8>().is_ok_and(|level| level > 127) {
        collector.note(number, Notice::Allowed);
    }
    let position = collector.position();
    collector.add(number, block)?;
    if is_listing && third.ends_with('Z') {
        collector.expire_from(position, number, third)?;
    }
    Ok(())
}

/// Whether a prefix seems to have lost the last digit of its length, like `192.0.1.0/2`.
fn seems_cut_off(block: Block) -> bool {
    let is_short = |prefix: Prefix| prefix.length() <= prefix.family().width() / 10;
    block.cleared_host_bits() && block.as_prefix().is_some_and(is_short)
}

/// The fast path: reads lines while each is an IPv4 address or prefix, with an optional count.
fn read_plain_v4(scanner: &mut Scanner, collector: &mut Collector) -> Result {
    loop {
        let ahead = scanner.peek()?;
        let Some((prefix, mut rest)) = address::leading_v4_prefix(ahead) else { return Ok(()) };
        if let [b'\t' | b',', count @ ..] = rest {
            rest = &count[count.iter().take(9).take_while(|byte| byte.is_ascii_digit()).count()..];
        }
        let ([b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..]) = rest else { return Ok(()) };
        let length = ahead.len() - rest.len();
        collector.push(scanner.line(), prefix)?;
        scanner.skip_line(length);
    }
}

fn parse_row(line: &str, format: Format) -> Result<Option<Block>, Problem<'_>> {
    let (row, open_quote) = columns::strip_comment(line);
    if address::has_bad_byte_in_entry(row) {
        return Err(Problem::Row(NOT_UTF8));
    }
    let mut words = Words(row);
    let Some(Word { text: first, .. }) = words.next() else { return Ok(None) };
    let parsed = Block::parse(first);
    // In `Name:first-last` the name is free text, so it may contain a comment marker such as `#`.
    let name_has_comment = parsed.is_err() && !address::may_be_typo(first);
    let named = named_range(row).or_else(|| name_has_comment.then(|| named_range(line))?);
    match (parsed, named) {
        (Ok(block), Some(Ok(range))) if !range.contains(block) => {
            Err(Problem::Row("starts with an address and ends with another range: keep one"))
        }
        (_, Some(range)) => range.map(Some),
        (Err(_), None)
            if !address::may_be_typo(first) && words.clone().any(|word| is_block(word.text)) =>
        {
            Err(Problem::AddressNotFirst)
        }
        (Err(flaw), None) => Err(Problem::Value(flaw, first)),
        (Ok(_), None) if open_quote => Err(Problem::OpenQuote),
        (Ok(block), None) => match format {
            Format::Ranges if first.contains(['-', '/']) => Ok(Some(block)),
            Format::Ranges => range_columns(first, words).map(Some),
            _ => with_columns(block, first, words).map(Some),
        },
    }
}

fn is_block(text: &str) -> bool {
    // A lone "::" is more often punctuation than the unspecified address.
    text.len() > 2 && text.contains(['.', ':']) && Block::parse(text).is_ok()
}

/// `Name:first-last`, the IPv4-only format of peer-to-peer block lists.
fn named_range(row: &str) -> Option<Result<Block, Problem<'_>>> {
    let range = row.rsplit_once(':')?.1.trim_matches([' ', '"', ',', ';']);
    let first = range.split_once('-')?.0.trim_ascii();
    address::has_address_shape(first)
        .then(|| Block::parse(range).map_err(|flaw| Problem::Value(flaw, range)))
}

fn range_columns<'a>(first: &str, mut words: Words) -> Result<Block, Problem<'a>> {
    let last = words.next().and_then(|word| address::parse(word.text));
    let (Some(first), Some(last)) = (address::parse(first), last) else {
        return Err(Problem::Row("has no last address in its second column"));
    };
    Block::range(first, last).map_err(Problem::Range)
}

/// Checks the columns after a valid entry for a range's end or a netmask, and ignores the others.
fn with_columns<'a>(
    block: Block,
    first: &'a str,
    mut words: Words<'a>,
) -> Result<Block, Problem<'a>> {
    let all = words.clone();
    let Some(second) = words.find(|word| !matches!(word.text, "netmask" | "mask")) else {
        return Ok(block);
    };
    if let Some(other) = address::parse(second.text)
        && let Some(host) = address::parse(first)
    {
        let third = words.next().map_or("", |word| word.text);
        return confirmed_range(host, other, third)
            .or_else(|| with_netmask_column(host, other))
            .ok_or(Problem::TwoAddresses(first, second.text));
    }
    // In `first-last , level , name`, the name may itself be an address.
    let is_named_range = first.contains('-') && address::is_number(second.text);
    if !is_named_range && let Some(other) = later_address(all) {
        return Err(Problem::TwoAddresses(first, other));
    }
    if second.text.contains('.')
        && address::has_address_shape(second.text)
        && let Err(flaw) = Block::parse(second.text)
    {
        return Err(Problem::Value(flaw, second.text));
    }
    Ok(block)
}

/// Returns `first-last` as a range if the third column has that range's prefix or prefix length.
fn confirmed_range(first: Prefix, last: Prefix, third: &str) -> Option<Block> {
    let range = Block::range(first, last).ok()?;
    let length = third.trim_start_matches('/').trim_end_matches(".0");
    let is_length = length.parse() == Ok(range.as_prefix()?.length());
    (is_length || (third.contains('/') && Block::parse(third).ok() == Some(range))).then_some(range)
}

/// Finds a second address that is a column of its own, and not a word in a remark.
fn later_address<'a>(words: Words<'a>) -> Option<&'a str> {
    let mut words = words.enumerate().peekable();
    let mut has_cells = false;
    while let Some((index, word)) = words.next() {
        has_cells |= word.starts_cell;
        let fills_cell = word.starts_cell && words.peek().is_none_or(|(_, next)| next.starts_cell);
        if (index == 0 || fills_cell || !has_cells) && is_block(word.text) {
            return Some(word.text);
        }
    }
    None
}

impl Problem<'_> {
    fn explain(&self, line: &str) -> String {
        let message = match *self {
            Self::Range(flaw) => flaw.explain(line),
            Self::Value(flaw, text) => flaw.explain(text) + &advice::for_line(line),
            Self::AddressNotFirst => format!(
                "{} does not start with its address: move that to the first column{}",
                quote(line),
                advice::for_line(line)
            ),
            Self::OpenQuote => format!(
                "{} leaves a quote open: remove line breaks from quoted cells, or use {}",
                quote(line),
                advice::column(1)
            ),
            Self::Row(cause) => format!("{} {cause}", quote(line)),
            Self::TwoAddresses(first, second) => format!(
                "{} and {} may be a range or two entries: if the first two columns are a range, \
                 use {FORMAT_RANGES}; to take only one of them, use {}",
                quote(first),
                quote(second),
                advice::column("N")
            ),
        };
        if columns::strip_comment(line).0.contains(BAD_BYTE) && !message.contains(NOT_UTF8) {
            return format!("{message}; the row also {NOT_UTF8}");
        }
        message
    }
}
