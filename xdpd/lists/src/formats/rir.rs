//! Reads the delegation statistics that regional Internet registries publish.
//!
//! A record is `registry|country|type|start|value|date|status`. The extended files add an id that
//! is the same for all the networks and autonomous systems of one organisation.

use std::collections::HashMap;

use crate::collector::{Collector, Notice};
use crate::error::{BAD_BYTE, Error, NOT_UTF8, Result, quote};
use crate::input::encoding::{plain_line, refuse_binary};
use crate::input::scanner::Scanner;
use crate::syntax::{columns, kind};
use crate::values::address;
use crate::{Asn, Block, Country, Family, MAX_ENTRIES, Prefix};

enum Resource {
    Network(Block),
    /// The first autonomous system number, and the count.
    Systems(u32, u32),
}

pub(crate) fn read(scanner: &mut Scanner, collector: &mut Collector) -> Result {
    let (asns, mut scratch) = (collector.selection.asns, String::new());
    let (mut declared_count, mut records) = (None, 0u64);
    // Networks wait until the end of the file, since their organisation's ASNs may come later.
    let (mut waiting, mut systems) = (Vec::new(), HashMap::<String, Vec<Asn>>::new());
    while let Some((number, line)) = scanner.next_line()? {
        let line = plain_line(line, &mut scratch);
        refuse_binary(number, line)?;
        let cells: Vec<&str> = line.split('|').map(str::trim_ascii).collect();
        let record = match cells[..] {
            _ if line.is_empty() || columns::is_comment(line) => continue,
            [.., "summary"] => continue,
            [_, _, ..] if line.contains(BAD_BYTE) => {
                return Err(Error::at(number, format!("{} {NOT_UTF8}", quote(line))));
            }
            [version, _, _, count, ..] if version.starts_with(char::is_numeric) => {
                declared_count = count.parse::<u64>().ok().map(|count| (number, count));
                continue;
            }
            [_, country, kind, start, value, _, status, ref more @ ..] => {
                resource(kind, start, value).map(|parsed| (parsed, country, status, more.first()))
            }
            _ if kind::is_markup(line) => return collector.web_page(number),
            _ => None,
        };
        records += 1;
        let Some((resource, country, status, id)) = record else {
            collector.reject(number, || not_a_record(line))?;
            continue;
        };
        if !matches!(status, "allocated" | "assigned") {
            continue;
        }
        let (country, id) = (Country::parse(country), id.filter(|id| !id.is_empty()));
        match (resource, id) {
            (Resource::Network(block), _) if asns.is_empty() => {
                if collector.selection.keeps(country, None) {
                    collector.add(number, block)?;
                }
            }
            (Resource::Network(_), Some(_)) if waiting.len() == MAX_ENTRIES => {
                return Err(collector.too_many(number));
            }
            (Resource::Network(block), Some(id)) => {
                waiting.push((number, block, country, id.to_string()))
            }
            (Resource::Systems(first, count), Some(id)) => {
                let wanted = asns.iter().filter(|asn| asn.0.wrapping_sub(first) < count);
                wanted.for_each(|&asn| systems.entry(id.to_string()).or_default().push(asn));
            }
            (_, None) => {}
        }
    }
    if !asns.is_empty() && waiting.is_empty() && records > 0 {
        let cause = "only the extended statistics tell the networks of an autonomous system";
        return Err(Error::whole(format!("{cause}: download those")));
    }
    for (number, block, country, id) in waiting {
        let asns = systems.get(&id).into_iter().flatten();
        if asns.filter(|&&asn| collector.selection.keeps(country, Some(asn))).count() > 0 {
            collector.add(number, block)?;
        }
    }
    if let Some((number, _)) = declared_count.filter(|&(_, count)| records < count) {
        collector.note(number, Notice::FewerRecords);
    }
    Ok(())
}

/// Parses a record's resource. For IPv4, `value` counts addresses and need not be a power of two.
fn resource(kind: &str, start: &str, value: &str) -> Option<Resource> {
    let value = value.parse::<u32>().ok().filter(|&number| number > 0)?;
    if kind == "asn" {
        return Some(Resource::Systems(start.parse().ok()?, value));
    }
    let first = address::parse(start)?;
    let block = match (kind, first.family()) {
        ("ipv4", Family::V4) => {
            let last = first.bits().checked_add(u128::from(value - 1) << 96)?;
            Block::range(first, Prefix::from_bits(Family::V4, last, 32)).ok()?
        }
        ("ipv6", Family::V6) if value <= 128 => Block::network(first, value as u8),
        _ => return None,
    };
    Some(Resource::Network(block))
}

fn not_a_record(line: &str) -> String {
    format!("{} is not a record like registry|NZ|ipv4|192.0.2.0|256|20300131|assigned", quote(line))
}
