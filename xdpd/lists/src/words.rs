//! Reads every address on each line, for logs, scripts and the rules of other programs.

use crate::block::{Flaw, with_netmask_column};
use crate::collector::{Collector, Notice};
use crate::encoding::plain_line;
use crate::error::Error;
use crate::scanner::Scanner;
use crate::{Block, address, advice, columns, kind};

pub(crate) fn read(scanner: &mut Scanner, collector: &mut Collector) -> Result<(), Error> {
    let mut scratch = String::new();
    while let Some((number, line)) = scanner.next_line()? {
        let line = plain_line(line, &mut scratch);
        advice::refuse_binary(number, line)?;
        if line.is_empty() || columns::is_comment(line) {
            continue;
        }
        // An error page often shows its reader's own address.
        if kind::is_markup(line) {
            return collector.web_page(number);
        }
        collector.note_content();
        add(number, columns::strip_comment(line).0, collector)?;
    }
    Ok(())
}

pub(crate) fn add(number: u64, text: &str, collector: &mut Collector) -> Result<(), Error> {
    let found = match blocks(text) {
        Ok(found) => found,
        Err((flaw, word)) => return collector.reject(number, || flaw.explain(word)),
    };
    let allows =
        |word: &str| ["allow", "except"].iter().any(|keyword| keyword.eq_ignore_ascii_case(word));
    if !found.is_empty() && text.split_ascii_whitespace().any(allows) {
        collector.note(number, Notice::Exception);
    }
    found.into_iter().try_for_each(|block| collector.add(number, block))
}

/// Returns every address, prefix and range in `text`. Fails at a word that is a broken address.
pub(crate) fn blocks(text: &str) -> Result<Vec<Block>, (Flaw, &str)> {
    let is_part = |c: char| c.is_alphanumeric() || ".:/-_[]*".contains(c);
    let words: Vec<&str> = text.split(|c| !is_part(c)).filter(|word| !word.is_empty()).collect();
    let (mut found, mut rest) = (Vec::new(), &words[..]);
    while let [word, later @ ..] = rest {
        rest = match range_or_netmask(word, later) {
            Some((block, used)) => {
                found.push(block.map_err(|flaw| (flaw, *word))?);
                &later[used..]
            }
            None => {
                extract(word, &mut found).map_err(|flaw| (flaw, *word))?;
                later
            }
        };
    }
    Ok(found)
}

/// Parses `first - last` or `network netmask`. Also returns how many words of `later` it used.
fn range_or_netmask(word: &str, later: &[&str]) -> Option<(Result<Block, Flaw>, usize)> {
    let first = address::parse(word)?;
    match later {
        ["-", last, ..] => Some((Block::range(first, address::parse(last)?), 2)),
        ["netmask" | "mask", mask, ..] => {
            Some((Ok(with_netmask_column(first, address::parse(mask)?)?), 2))
        }
        [mask, ..] => Some((Ok(with_netmask_column(first, address::parse(mask)?)?), 1)),
        [] => None,
    }
}

/// Adds a word's address to `found`, ignoring brackets, a port, a label like `sshd:` or a URL path.
fn extract(word: &str, found: &mut Vec<Block>) -> Result<(), Flaw> {
    let word = word.split_once("://").map_or(word, |(_, url)| url.split('/').next().unwrap_or(url));
    if let Some((inner, after)) = word.split_once('[').and_then(|(_, rest)| rest.split_once(']')) {
        let length = if after.starts_with('/') { after } else { "" };
        return extract(&format!("{}{length}", inner.trim_matches('[')), found);
    }
    let word = word.trim_matches(['[', ']']);
    let word = if word.contains(".*") { word } else { word.trim_matches('*') };
    let word = if word.ends_with("::") { word } else { word.trim_end_matches(':') };
    let is_label =
        |part: &str| !part.contains('.') && part.contains(|c: char| !c.is_ascii_hexdigit());
    let word =
        word.split_once(':').filter(|(head, _)| is_label(head)).map_or(word, |(_, rest)| rest);
    let bare = word.trim_end_matches('.');
    match Block::parse(bare) {
        // A lone "::" is punctuation.
        Ok(block) => found.extend((bare != "::").then_some(block)),
        Err(_) if word.contains('.') && word.contains(':') => {
            word.split(':').try_for_each(|part| extract(part, found))?;
        }
        Err(flaw) if address::has_address_shape(bare) && bare.contains(char::is_numeric) => {
            return Err(flaw);
        }
        Err(flaw) if address::is_wildcard(word) => return Err(flaw),
        Err(_) => {}
    }
    Ok(())
}
