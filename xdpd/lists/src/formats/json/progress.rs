//! State shared by the byte reader, which feeds the JSON parser, and the walker, which it calls.

use std::cell::Cell;

#[derive(Default)]
pub struct Progress {
    /// The line of the last byte read, not counting line endings.
    pub line: Cell<u64>,
    /// Bytes read of the current value. The parser buffers whole strings, so this is limited.
    pub value_bytes: Cell<usize>,
    pub saw_unselected_address: Cell<bool>,
}
