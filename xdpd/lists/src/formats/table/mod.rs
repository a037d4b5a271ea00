//! Reads a list as CSV, when the options name the address's column or filter the rows.

mod layout;
mod lines;
mod selectors;

use csv::ByteRecord;

use crate::collector::selection::Selection;
use crate::collector::{Collector, Notice};
use crate::error::{BAD_BYTE, Error, NOT_UTF8, Result, quote};
use crate::formats::words;
use crate::input::scanner::Scanner;
use crate::options::{FORMAT_RANGES, FORMAT_WORDS};
use crate::syntax::cells::{cells, dialect, first_address};
use crate::syntax::{free_text, kind};
use crate::values::address;
use crate::{Asn, Block, Country, Format, Options};
use layout::Layout;
use lines::Lines;

pub(crate) fn read(scanner: &mut Scanner, options: &Options, collector: &mut Collector) -> Result {
    scanner.skip_empty_lines()?;
    let (first_line, head) = (scanner.line(), lines::head(scanner)?);
    let mut top =
        head.iter().take_while(|line| kind::is_markup(line) || !address::mentions_address(line));
    if let Some(position) = top.position(|line| kind::is_markup(line)) {
        return collector.web_page(first_line + position as u64);
    }
    let Some(layout) = Layout::of(&head, first_line, options)? else { return Ok(()) };
    let mut table = dialect(layout.delimiter).from_reader(Lines::new(scanner, layout.delimiter));
    let (mut record, mut has_rows, mut headings) = (ByteRecord::new(), false, 0);
    while table.read_byte_record(&mut record).map_err(lines::cause)? {
        let number = table.get_mut().end_record();
        let cells = cells(&record, layout.delimiter);
        if has_unclosed_quote(&cells, &layout) {
            let cause = "a quote opens here and takes in the rows below: close it, or remove it";
            return Err(Error::at(number, cause));
        }
        let cell = cells.get(layout.address).copied().unwrap_or("");
        if cells.first().is_some_and(|first| first.starts_with("# ") || first.starts_with("```")) {
            // A comment that a spreadsheet has put in quotes, or the fence of pasted Markdown.
            continue;
        } else if address::mentions_address(cell) || address::may_be_typo(cell) && has_rows {
            has_rows = true;
        } else if cells.iter().all(|cell| cell.is_empty()) {
            continue;
        } else if kind::is_totals(&cells.join(" ")) {
            collector.note(number, Notice::Totals);
            continue;
        } else if !has_rows && headings <= kind::MAX_HEADING_ROWS && layout::is_heading(&cells) {
            headings += 1;
            collector.note_content();
            continue;
        }
        add_row(number, &cells, &layout, options.format, collector)?;
    }
    Ok(())
}

/// Whether an unclosed quote has made a cell swallow later rows, whose entries would be lost.
fn has_unclosed_quote(cells: &[&str], layout: &Layout) -> bool {
    let mut later_lines = cells.iter().flat_map(|cell| cell.lines().skip(1));
    later_lines.any(|line| {
        let cell = line.split(char::from(layout.delimiter)).nth(layout.address).unwrap_or("");
        Block::parse(cell.trim_matches([' ', '"'])).is_ok()
    })
}

/// Returns the address, country or ASN text of a row if it has a byte that is not UTF-8.
fn cell_with_bad_byte(cells: &[&str], layout: &Layout, format: Format) -> Option<String> {
    cells.iter().find(|cell| cell.contains(BAD_BYTE))?;
    let mut codes = [layout.country, layout.asn].into_iter().filter_map(|index| cells.get(index?));
    let code = codes.find(|cell| cell.contains(BAD_BYTE) && selectors::is_given(cell));
    // With spaces as delimiters, `first - last` is three cells.
    let (width, gap) = match layout.delimiter {
        b' ' => (3, " "),
        _ => (1 + usize::from(format == Format::Ranges || !layout.is_address_explicit), ","),
    };
    let entry =
        cells.iter().skip(layout.address).take(width).copied().collect::<Vec<_>>().join(gap);
    address::has_bad_byte_in_entry(&entry).then_some(entry).or(code.map(ToString::to_string))
}

fn add_row(
    number: u64,
    cells: &[&str],
    layout: &Layout,
    format: Format,
    collector: &mut Collector,
) -> Result {
    let cell_at =
        |column: Option<usize>| column.and_then(|index| cells.get(index)).copied().unwrap_or("");
    let (cell, next) = (cell_at(Some(layout.address)), cell_at(Some(layout.address + 1)));
    let (country, asn) = (Country::parse(cell_at(layout.country)), Asn::parse(cell_at(layout.asn)));
    if let Some(text) = cell_with_bad_byte(cells, layout, format) {
        return collector.reject(number, || format!("{} {NOT_UTF8}", quote(&text)));
    }
    let is_given = |column| selectors::is_given(cell_at(column));
    let Selection { countries, asns, .. } = collector.selection;
    if !countries.is_empty() && country.is_none() && is_given(layout.country)
        || !asns.is_empty() && asn.is_none() && is_given(layout.asn)
    {
        collector.note(number, Notice::NoCode);
    }
    let block = match (format, address::parse(cell), address::parse(next)) {
        (Format::Words, ..) if collector.selection.keeps(country, asn) => {
            return words::add(number, cell, collector);
        }
        (Format::Words, ..) => return Ok(()),
        (Format::Ranges, Some(first), Some(last)) => {
            Block::range(first, last).map_err(|flaw| flaw.explain(&format!("{first}-{last}")))
        }
        (Format::Ranges, Some(_), None) => {
            Err(format!("{} has no last address in the column after it", quote(cell)))
        }
        (_, Some(_), Some(_)) if !layout.is_address_explicit => {
            let cause = format!("{} and {} look like a range", quote(cell), quote(next));
            return Err(Error::at(number, format!("{cause}: use {FORMAT_RANGES}")));
        }
        _ => Block::parse(cell).map_err(|flaw| {
            let advice = match (first_address(cells), free_text::blocks(cell)) {
                (_, Ok(found)) if !found.is_empty() => format!("; or add {FORMAT_WORDS}"),
                (Some(other), _) => format!("; this row has one in column {}", other + 1),
                _ => String::new(),
            };
            format!("column {}: {}{advice}", layout.address + 1, flaw.explain(cell))
        }),
    };
    match block {
        Ok(block) if collector.selection.keeps(country, asn) => collector.add(number, block),
        Ok(_) => Ok(()),
        Err(cause) => collector.reject(number, || cause),
    }
}
