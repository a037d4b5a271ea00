//! Finds the addresses in free text, such as a line of a log.

use crate::values::address;
use crate::values::block::{Block, Flaw, with_netmask_column};

/// Returns every address, prefix and range in `text`. Fails at a word that is a broken address.
pub(crate) fn blocks(text: &str) -> Result<Vec<Block>, (Flaw, &str)> {
    if address::has_bad_byte_in_entry(text) {
        return Err((Flaw::Address, text));
    }
    let is_part = |c: char| c.is_alphanumeric() || ".:/-_[]*".contains(c);
    let words: Vec<&str> = text.split(|c| !is_part(c)).filter(|word| !word.is_empty()).collect();
    let (mut found, mut rest) = (Vec::new(), &words[..]);
    while let [word, later @ ..] = rest {
        let (added, used) = match range_or_netmask(word, later) {
            Some((block, used)) => (block.map(|block| found.push(block)), used),
            None => (extract(word, &mut found), 0),
        };
        added.map_err(|flaw| (flaw, *word))?;
        rest = &later[used..];
    }
    Ok(found)
}

/// Parses `first - last` or `network netmask`. Also returns how many words of `later` it used.
fn range_or_netmask(word: &str, later: &[&str]) -> Option<(Result<Block, Flaw>, usize)> {
    let first = address::parse(word)?;
    let network = |mask: &str| with_netmask_column(first, address::parse(mask)?);
    match later {
        ["-", last, ..] => Some((Block::range(first, address::parse(last)?), 2)),
        ["netmask" | "mask", mask, ..] => Some((Ok(network(mask)?), 2)),
        [mask, ..] => Some((Ok(network(mask)?), 1)),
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
