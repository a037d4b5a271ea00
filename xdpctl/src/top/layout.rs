//! Shares the screen out among the tables, and fits each into its part.

use ratatui::layout::Rect;

use super::table::{Cell, Table};

const GAP: u16 = 2;
/// The narrowest screen on which two tables stand side by side.
const WIDE: u16 = 76;
/// The width of an abbreviated amount. It is fixed, so that columns do not move.
const AMOUNT: usize = 5;
/// The index of the table of victims, and the lines that it gets before any other table gets one.
pub const VICTIMS: usize = 9;
const VICTIM_LINES: usize = 6;
/// The tables that share each horizontal band of the screen, by index, from the top.
const BANDS: [&[usize]; 7] = [&[VICTIMS], &[0], &[8], &[1, 2], &[3, 4], &[5, 6], &[7]];
/// Each row starts with room for the `!` that marks loss.
const MARK: usize = 2;
/// Room for the table's number and hidden-row count in the first title, as in "1 INTERFACE +12".
const TITLE_EXTRAS: usize = 6;

/// Returns the index and the rectangle of each table that has rows.
pub fn arrange(tables: &[Table; 10], area: Rect) -> Vec<(usize, Rect)> {
    let abreast = if area.width >= WIDE { 2 } else { 1 };
    let mut bands: Vec<_> =
        BANDS.iter().flat_map(|band| band.chunks(abreast)).map(Vec::from).collect();
    bands.iter_mut().for_each(|band| band.retain(|&index| !tables[index].rows.is_empty()));
    bands.retain(|band| !band.is_empty());
    let rows =
        |band: &[usize]| band.iter().map(|&index| tables[index].rows.len()).max().unwrap_or(0);
    let wanted: Vec<usize> = bands.iter().map(|band| 1 + rows(band)).collect();
    // Put blank lines between the bands only if there is still room for five rows of each.
    let modest: usize = wanted.iter().map(|&height| height.min(6) + 1).sum();
    let spacing = u16::from(modest <= usize::from(area.height));
    let first_lines = if tables[VICTIMS].rows.is_empty() { 0 } else { wanted[0].min(VICTIM_LINES) };
    let heights = share(area.height - spacing * bands.len() as u16, &wanted, first_lines);

    let (mut places, mut y) = (Vec::new(), area.y);
    for (band, height) in bands.into_iter().zip(heights) {
        y += spacing;
        let whole = Rect { y, height, ..area };
        if let [left, right] = band[..] {
            let need = |index: usize| natural_width(&tables[index]).min(area.width.into()) as u16;
            let room = area.width - GAP;
            let width = (room / 2).min(room.saturating_sub(need(right)).max(need(left)));
            places.push((left, Rect { width, ..whole }));
            places.push((right, Rect { x: area.x + width + GAP, width: room - width, ..whole }));
        } else {
            places.push((band[0], whole));
        }
        y += height;
    }
    places
}

/// Gives the first band `first_lines`, and then the bands one line at a time in turn, until the
/// lines run out or all have enough.
fn share(lines: u16, wanted: &[usize], first_lines: usize) -> Vec<u16> {
    let mut heights = vec![0; wanted.len()];
    let rounds = 0..wanted.iter().copied().max().unwrap_or(0);
    let has_turn =
        move |round, index: usize| round < wanted[index] && (index > 0 || round >= first_lines);
    let turns =
        rounds.flat_map(|round| (0..wanted.len()).filter(move |&index| has_turn(round, index)));
    let turns = std::iter::repeat_n(0, first_lines).chain(turns);
    turns.take(lines.into()).for_each(|index| heights[index] += 1);
    heights
}

/// The width that each column needs to show everything.
pub fn widths(table: &Table) -> Vec<usize> {
    let width = |(column, (title, _)): (usize, &(&str, &str))| {
        let cells = table.rows.iter().map(|row| match &row.cells[column] {
            Cell::Text(text) => text.chars().count() + if column == 0 { MARK } else { 0 },
            _ => AMOUNT,
        });
        cells.fold(title.len() + if column == 0 { TITLE_EXTRAS } else { 0 }, usize::max)
    };
    table.columns.iter().enumerate().map(width).collect()
}

pub fn natural_width(table: &Table) -> usize {
    widths(table).iter().map(|width| width + 1).sum::<usize>() - 1
}

/// Pads or cuts to exactly `width` characters.
pub fn fit(text: &str, width: usize, to_the_right: bool) -> String {
    match text.chars().count() > width {
        true => text.chars().take(width.saturating_sub(1)).chain(['…']).take(width).collect(),
        false if to_the_right => format!("{text:>width$}"),
        false => format!("{text:<width$}"),
    }
}
