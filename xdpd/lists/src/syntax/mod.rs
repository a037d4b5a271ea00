//! What the readers in `formats` share: splitting a line, and recognising what it holds.

pub(crate) mod advice;
pub(crate) mod cells;
pub(crate) mod columns;
pub(crate) mod free_text;
pub(crate) mod kind;
