//! Reads nftables sets: `nft list set` output, `add element` commands and `define` blocks.
//!
//! It reads by token and not by line, because scripts put a million elements on one line.

use std::collections::HashSet;

use crate::collector::{Collector, Notice};
use crate::error::{BAD_BYTE, Error, NOT_UTF8, Result, quote};
use crate::input::scanner::{MAX_LINE_BYTES, Scanner};
use crate::values::address;

const MAX_DEPTH: usize = 64;
const MAX_VARIABLE_BYTES: usize = 1 << 20;
/// Keywords that may follow an element's value, as in `192.0.2.1 timeout 1h`.
const SUFFIXES: [&str; 8] =
    ["timeout", "expires", "counter", "comment", "limit", "quota", "last", "ct"];

pub(crate) fn read(scanner: &mut Scanner, collector: &mut Collector) -> Result {
    let mut reader = Reader {
        scanner,
        collector,
        phrase: String::new(),
        line: 0,
        variables: HashSet::new(),
        variable_bytes: 0,
        set: None,
        filled_set: None,
    };
    reader.statements(0)
}

struct Reader<'a, 'input, 'out> {
    scanner: &'a mut Scanner<'input>,
    collector: &'a mut Collector<'out>,
    /// The words since the last punctuation, with one space between them.
    phrase: String,
    /// Where `phrase` starts.
    line: u64,
    variables: HashSet<String>,
    variable_bytes: usize,
    /// The name of the set being read, and of the last one that had elements.
    set: Option<String>,
    filled_set: Option<String>,
}

impl Reader<'_, '_, '_> {
    /// Fills `phrase` up to one of `ends`, and returns that byte. Skips comments and quoted text.
    fn next_phrase(&mut self, ends: &[u8]) -> Result<Option<u8>> {
        let mut phrase = Vec::with_capacity(64);
        let (mut in_comment, mut in_string) = (false, false);
        let end = loop {
            if phrase.is_empty() {
                self.line = self.scanner.line();
            }
            let Some(byte) = self.scanner.next_byte()? else { break None };
            match byte {
                b'\n' if in_string => return Err(Error::at(self.line, "a quote is left open")),
                b'\n' => in_comment = false,
                b'"' if !in_comment => in_string = !in_string,
                b'#' if !in_string => in_comment = true,
                _ => {}
            }
            if in_comment || in_string {
                continue;
            }
            if ends.contains(&byte) {
                break Some(byte);
            }
            if !byte.is_ascii_whitespace() && byte != b'\\' {
                phrase.push(byte);
            } else if !phrase.is_empty() && !phrase.ends_with(b" ") {
                phrase.push(b' ');
            }
            if phrase.len() > MAX_LINE_BYTES {
                let cause = "a statement or element is longer than the limit of 64 KiB";
                return Err(Error::at(self.line, cause));
            }
        };
        self.phrase = String::from_utf8_lossy(phrase.trim_ascii_end()).into_owned();
        Ok(end)
    }

    /// Reads the file (at depth 0), or the inside of a table or set.
    fn statements(&mut self, depth: usize) -> Result {
        if depth > MAX_DEPTH {
            let cause = format!("braces nest deeper than the limit of {MAX_DEPTH}");
            return Err(Error::at(self.line, cause));
        }
        loop {
            let end = self.next_phrase(b"{};\n")?;
            match end {
                Some(b'{') => self.block(depth)?,
                _ if self.phrase.is_empty() => {}
                _ => self.simple_statement(depth)?,
            }
            match (end, depth) {
                (None, 0) | (Some(b'}'), 1..) => return Ok(()),
                (None, _) => return Err(self.cut_off()),
                (Some(b'}'), 0) => return Err(Error::at(self.line, "a \"}\" closes nothing")),
                _ => {}
            }
        }
    }

    fn block(&mut self, depth: usize) -> Result {
        let head = self.phrase.clone();
        let words: Vec<_> = head.split([' ', '=']).filter(|word| !word.is_empty()).collect();
        match words[..] {
            ["elements"] => self.elements(),
            ["add" | "create", "element", .., name] | ["define", name] => {
                self.name_set(name, words[0] == "define")?;
                self.elements()
            }
            ["set" | "map", .., name] | ["add" | "create", "set" | "map", .., name] => {
                self.name_set(name, false)?;
                self.statements(depth + 1)
            }
            ["table", ..] | ["add" | "create", "table", ..] => self.statements(depth + 1),
            [] | ["delete" | "destroy" | "redefine", ..] => {
                let cause = format!("the block after {} does not add to a set", quote(&head));
                Err(Error::at(self.line, cause))
            }
            // Skip chains and rules, since their addresses are not members of a set.
            _ => self.skip_block(),
        }
    }

    fn simple_statement(&mut self, depth: usize) -> Result {
        let phrase = self.phrase.clone();
        if let Some((name, value)) = phrase.strip_prefix("define ").and_then(|s| s.split_once('='))
        {
            self.name_set(name.trim(), true)?;
            self.enter_set();
            self.phrase = value.trim().to_owned();
            return self.element();
        }
        let is_expected = match phrase.split(' ').next() {
            Some("add" | "create" | "insert" | "flush" | "delete" | "destroy" | "table") => {
                !phrase.contains(" element ")
            }
            _ => depth > 0 && !address::mentions_address(&phrase),
        };
        if is_expected {
            return Ok(());
        }
        self.collector
            .reject(self.line, || format!("{} is not part of an nftables set", quote(&phrase)))
    }

    fn name_set(&mut self, name: &str, is_variable: bool) -> Result {
        self.set = Some(name.to_owned());
        if is_variable && self.variables.insert(name.to_owned()) {
            self.variable_bytes += name.len();
        }
        if self.variable_bytes > MAX_VARIABLE_BYTES {
            return Err(Error::at(self.line, "the defined names exceed the limit of 1 MiB"));
        }
        Ok(())
    }

    fn enter_set(&mut self) {
        if self.filled_set.is_some() && self.filled_set != self.set {
            self.collector.note(self.line, Notice::AnotherSet);
        }
        self.filled_set.clone_from(&self.set);
    }

    fn elements(&mut self) -> Result {
        self.enter_set();
        loop {
            let end = self.next_phrase(b",}")?.ok_or_else(|| self.cut_off())?;
            if !self.phrase.is_empty() {
                self.element()?;
            }
            if end == b'}' {
                return Ok(());
            }
        }
    }

    fn element(&mut self) -> Result {
        let (line, phrase) = (self.line, self.phrase.as_str());
        // A variable's addresses were already added at its definition.
        if phrase.strip_prefix('$').is_some_and(|name| self.variables.contains(name)) {
            return Ok(());
        }
        let value_words = phrase.split(' ').take_while(|word| !SUFFIXES.contains(word));
        let value_length = value_words.map(|word| word.len() + 1).sum::<usize>().saturating_sub(1);
        let (value, suffixes) = phrase.split_at(value_length);
        let cause = if phrase.contains(BAD_BYTE) {
            NOT_UTF8
        } else if value.contains(" . ") || phrase.contains(" : ") {
            "is more than an address: concatenations and maps do not load"
        } else if phrase.split(' ').skip(1).any(address::has_address_shape)
            && (!value.contains('-') || address::mentions_address(suffixes))
        {
            "holds two addresses: put a comma between them"
        } else {
            if suffixes.contains("expires") || suffixes.contains("timeout") {
                self.collector.note(line, Notice::Timeout);
            }
            return self.collector.add_text(line, value);
        };
        self.collector.reject(line, || format!("{} {cause}", quote(phrase)))
    }

    fn skip_block(&mut self) -> Result {
        let mut open = 1_u64;
        while open > 0 {
            match self.next_phrase(b"{},\n")?.ok_or_else(|| self.cut_off())? {
                b'{' => open += 1,
                b'}' => open -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    fn cut_off(&self) -> Error {
        Error::at(self.line, "the list is cut off: a \"{\" is never closed")
    }
}
