//! The tables of `top`, independent of whether they go to a screen or a pipe.

use crate::output::plain;
use crate::words::{abbreviate, whole};

pub enum Cell {
    Text(String),
    /// A rate or a count.
    Amount(f64),
    /// Packets per bulk, if there was a bulk.
    Bulk(Option<f64>),
}

impl Cell {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(plain(&text.to_string()))
    }

    /// The cell's text for the screen, with amounts abbreviated.
    pub fn short(&self) -> String {
        match self {
            Self::Amount(amount) => abbreviate(*amount),
            _ => self.full(),
        }
    }

    /// The cell's text for a pipe, with amounts in full.
    pub fn full(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Amount(amount) => whole(*amount).to_string(),
            Self::Bulk(average) => average.map_or("-".into(), |packets| format!("{packets:.1}")),
        }
    }
}

pub struct Row {
    pub cells: Vec<Cell>,
    /// The packets per second that the row stands for.
    pub rate: f64,
    /// Whether the row had packet loss in this interval. Intended drops do not count.
    pub is_losing: bool,
}

pub struct Table {
    /// Each column's heading in the full-screen view, and its name in `key=value` output.
    pub columns: &'static [(&'static str, &'static str)],
    pub rows: Vec<Row>,
}
