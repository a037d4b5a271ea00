//! What the feed and the walker tell each other, past the parser between them.

use std::cell::Cell;

#[derive(Default)]
pub struct Progress {
    /// Where the last byte that is not a line ending was.
    pub line: Cell<u64>,
    /// The parser buffers a string whole, so the feed has to stop a huge one.
    pub value_bytes: Cell<usize>,
    pub passed_address: Cell<bool>,
}
