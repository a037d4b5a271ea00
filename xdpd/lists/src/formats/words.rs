//! Reads every address on each line, for logs, scripts and the rules of other programs.

use crate::collector::{Collector, Notice};
use crate::error::Result;
use crate::input::encoding::{plain_line, refuse_binary};
use crate::input::scanner::Scanner;
use crate::syntax::{columns, free_text, kind};

pub(crate) fn read(scanner: &mut Scanner, collector: &mut Collector) -> Result {
    let mut scratch = String::new();
    while let Some((number, line)) = scanner.next_line()? {
        let line = plain_line(line, &mut scratch);
        refuse_binary(number, line)?;
        if line.is_empty() || columns::is_comment(line) {
            continue;
        }
        // Do not read a web page: an error page often shows the client's own address.
        if kind::is_markup(line) {
            return collector.web_page(number);
        }
        collector.note_content();
        add(number, columns::strip_comment(line).0, collector)?;
    }
    Ok(())
}

pub(crate) fn add(number: u64, text: &str, collector: &mut Collector) -> Result {
    let found = match free_text::blocks(text) {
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
