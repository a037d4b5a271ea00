//! Refuses a config that would take too much memory to read, before the TOML parser runs.
//!
//! The parser takes up to 80 times the size of a long array of short values. A set's `entries` are
//! [split](super::split) into pieces to avoid that, but any other array can be as long. So a first
//! pass with the lexer, which takes no memory, estimates the cost.

use toml_parser::lexer::TokenKind;
use xdpd_abi::tables::MAX_RULES;
use xdpd_lists::Block;
use xdpd_policy::error::{Result, bail};

use super::split::split;

/// Parsing may use this many times the config's size, or `ALWAYS_ALLOWED_BYTES` if that is more.
const MAX_TIMES_ITS_SIZE: usize = 20;
const ALWAYS_ALLOWED_BYTES: usize = 64 << 20;
/// An extra allowance for each rule, because rules cannot move to a list file.
const ALLOWED_BYTES_PER_RULE: usize = 8 << 10;

// The memory that each item takes, as measured and rounded up.
const TOKEN_BYTES: usize = 48;
const NODE_BYTES: usize = 64;
const ARRAY_BYTES: usize = 240;
const TABLE_BYTES: usize = 1150;
const VALUE_BYTES: usize = 64;
const PREFIX_BYTES: usize = 96;
/// The text is in memory three times: as bytes, as a string and as the outline.
const TEXT_COPIES: usize = 3;

/// The estimate for a config file and its drop-ins so far.
#[derive(Default)]
pub struct Budget {
    text_bytes: usize,
    kept_bytes: usize,
    rules: usize,
}

impl Budget {
    /// Adds one file to the estimate, and fails if parsing it would exceed the budget.
    pub fn admit(&mut self, text: &str) -> Result<()> {
        let rules = text.lines().filter(|line| line.trim_start().starts_with("[[rules]]")).count();
        if rules > MAX_RULES {
            bail!(Exhausted, "that makes {rules} rules, and the limit is {MAX_RULES}; remove some");
        }
        let with = if self.text_bytes > 0 { ", with the files before it," } else { "" };
        self.text_bytes += text.len();
        self.kept_bytes += TEXT_COPIES * text.len();
        let split = split(text);
        let pieces = split.pieces.iter().map(|piece| Cost::of(&piece.document()));
        let mut needed = 0;
        for cost in [Cost::of(&split.outline)].into_iter().chain(pieces) {
            needed = needed.max(self.kept_bytes + cost.tree + cost.tokens.max(cost.kept));
            self.kept_bytes += cost.kept;
            self.rules += cost.rules;
        }
        let allowed = ALWAYS_ALLOWED_BYTES.max(MAX_TIMES_ITS_SIZE * self.text_bytes)
            + ALLOWED_BYTES_PER_RULE * self.rules.min(MAX_RULES);
        if needed > allowed {
            bail!(
                Exhausted,
                "it has so many values that reading it{with} would take about {} MiB of memory; \
                 move the addresses to list files, name those in `files` under [sets.NAME], and \
                 write @NAME in rules",
                needed >> 20
            );
        }
        Ok(())
    }
}

/// The memory that parsing one document takes.
#[derive(Default)]
struct Cost {
    /// Bytes that are freed once the tree is built.
    tokens: usize,
    /// Bytes that are freed once the tree has become a part of the policy.
    tree: usize,
    /// Bytes that stay in use as part of the policy.
    kept: usize,
    /// Counted by the key `action`, which every rule has, whichever TOML syntax it is written in.
    rules: usize,
}

impl Cost {
    fn of(text: &str) -> Self {
        let mut cost = Self::default();
        let (mut depth, mut is_in_value) = (0_usize, false);
        for token in toml_parser::Source::new(text).lex() {
            let (start, end) = (token.span().start(), token.span().end());
            cost.tokens += TOKEN_BYTES;
            cost.rules += usize::from(&text[start..end] == "action");
            match token.kind() {
                TokenKind::LeftSquareBracket if is_in_value => {
                    depth += 1;
                    cost.tree += ARRAY_BYTES;
                }
                TokenKind::LeftSquareBracket if text[start..].starts_with("[[") => {}
                TokenKind::LeftSquareBracket | TokenKind::Dot => cost.tree += TABLE_BYTES,
                TokenKind::LeftCurlyBracket => {
                    depth += 1;
                    cost.tree += TABLE_BYTES;
                }
                TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                    depth = depth.saturating_sub(1);
                }
                TokenKind::Equals => is_in_value = true,
                TokenKind::Newline if depth == 0 => is_in_value = false,
                TokenKind::Atom
                | TokenKind::BasicString
                | TokenKind::LiteralString
                | TokenKind::MlBasicString
                | TokenKind::MlLiteralString
                    if is_in_value =>
                {
                    cost.add_value(&text[start..end]);
                }
                _ => {}
            }
        }
        cost
    }

    /// One string may be many values, as in `"80,443"`, and one range may be many prefixes.
    fn add_value(&mut self, token: &str) {
        self.tree += NODE_BYTES;
        for value in token.trim_matches(['"', '\'']).split(',') {
            let block = value.trim().trim_start_matches('!').parse::<Block>();
            self.kept +=
                VALUE_BYTES + PREFIX_BYTES * block.map_or(0, |block| block.prefixes().count());
        }
    }
}
