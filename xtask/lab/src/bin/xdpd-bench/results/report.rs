//! Collects the experiments' results in tables.

use std::thread;

use serde::Serialize;

use super::figure::{Figure, grouped};
use super::plot::Plot;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Cell {
    Text(String),
    Figure(Figure),
    WithUnit { unit: String, value: Figure },
}

impl Cell {
    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Figure(figure) => figure.to_string(),
            Self::WithUnit { unit, value } => format!("{value} {unit}"),
        }
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Figure> for Cell {
    fn from(figure: Figure) -> Self {
        Self::Figure(figure)
    }
}

/// A row of a table, from texts and figures.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($crate::results::report::Cell::from($cell.to_owned())),*] };
}
pub(crate) use row;

#[derive(Serialize)]
pub struct Table {
    /// The NAME in `<!-- bench NAME -->`, which marks the table's place in the docs.
    pub name: &'static str,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    /// Formats the table with aligned columns, so that it also reads well in a terminal.
    pub fn markdown(&self) -> String {
        let body = self.rows.iter().map(|row| row.iter().map(Cell::text).collect());
        let mut lines: Vec<Vec<String>> = [self.columns.clone()].into_iter().chain(body).collect();
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let widths: Vec<usize> = (0..self.columns.len()).filter_map(width).collect();
        lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
        let line = |cells: &Vec<String>| {
            let cells = cells.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} "));
            cells.collect::<String>() + "|\n"
        };
        lines.iter().map(line).collect()
    }
}

/// The target for the ratio of xdpd's figure to the peer's.
#[derive(Clone, Copy)]
pub enum Goal {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    None,
}

impl Goal {
    fn judge(self, ratio: &Figure) -> (String, &'static str) {
        let (text, holds): (_, &dyn Fn(f64) -> bool) = match self {
            Self::AtMost(limit) => (format!("≤ {limit}"), &move |ratio| ratio <= limit),
            Self::Below(limit) => (format!("< {limit}"), &move |ratio| ratio < limit),
            Self::AtLeast(limit) => (format!("≥ {limit}"), &move |ratio| ratio >= limit),
            Self::None => return (String::new(), ""),
        };
        let is_clear = holds(ratio.quantile(0.25)) == holds(ratio.quantile(0.75));
        let verdict = match (holds(ratio.median()), is_clear) {
            (true, true) => "met",
            (true, false) => "met, within the spread",
            (false, false) => "missed, within the spread",
            (false, true) => "missed",
        };
        (text, verdict)
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    pub tables: Vec<Table>,
    /// The experiments that panicked or failed a check, and so have no figures.
    pub failed: Vec<String>,
    #[serde(skip)]
    pub plots: Vec<Plot>,
}

/// Runs `work` on a new thread. The namespaces that it enters end with the thread, as do their
/// pins.
pub fn isolated<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let joined = thread::scope(|scope| scope.spawn(work).join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Report {
    /// Like [`isolated`], but a failure is noted and the run goes on.
    pub fn attempt(&mut self, name: &str, work: impl FnOnce(&mut Self) + Send) {
        if thread::scope(|scope| scope.spawn(|| work(self)).join()).is_err() {
            self.failed.push(name.into());
        }
    }

    /// Adds a plot, and its figures as a table of the same name.
    pub fn plot(&mut self, plot: Plot) {
        let columns = [&[plot.x_label], &plot.series[..]].concat();
        for (size, figures) in &plot.points {
            let mut row = row![grouped(*size)];
            row.extend(figures.iter().cloned().map(Cell::from));
            self.add(plot.name, &columns, row);
        }
        self.plots.push(plot);
    }

    /// Adds a row to a table. The first row creates the table.
    pub fn add(&mut self, name: &'static str, columns: &[&str], row: Vec<Cell>) {
        assert_eq!(columns.len(), row.len(), "a row of {name} does not fit its columns");
        match self.tables.iter_mut().find(|table| table.name == name) {
            Some(table) => table.rows.push(row),
            None => {
                let columns = columns.iter().map(|&column| column.into()).collect();
                self.tables.push(Table { name, columns, rows: vec![row] });
            }
        }
    }

    pub fn compare(
        &mut self,
        work: &str,
        unit: &str,
        ours: &Figure,
        (peer, theirs): (&str, &Figure),
        goal: Goal,
    ) {
        let ratio = ours.over(theirs);
        let (target, verdict) = goal.judge(&ratio);
        let cell = |value: &Figure| Cell::WithUnit { unit: unit.into(), value: value.clone() };
        let mut row = vec![work.into(), cell(ours), peer.into(), cell(theirs)];
        row.extend(row![ratio, target, verdict]);
        let table =
            if ["ns", "kpps"].contains(&unit) { "packet-targets" } else { "daemon-targets" };
        self.add(table, &["Work", "xdpd", "Against", "Its figure", "Ratio", "Target", ""], row);
    }
}
