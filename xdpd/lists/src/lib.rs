//! Address prefixes, and the reader for the lists that xdpd and xdpctl load.
//!
//! A list streams through `input` (gzip, size limit), `archive` (tar), `encoding` and `scanner`,
//! then through the reader for its format or its `kind`, into the `collector`.

mod address;
mod advice;
mod archive;
mod block;
mod collector;
mod columns;
mod encoding;
mod error;
mod hosts;
mod input;
mod ipset;
mod json;
mod kind;
mod mmdb;
mod nft;
mod options;
mod paths;
mod prefix;
mod rir;
mod rows;
mod scanner;
mod selection;
mod table;
mod words;

pub use block::Block;
pub use collector::Summary;
pub use encoding::decode_text;
pub use error::Error;
pub use options::{Asn, Column, Country, Format, MAX_ENTRIES, MAX_LIST_BYTES, Options};
pub use paths::{expand, is_glob};
pub use prefix::{Family, Prefix};

use collector::Collector;
use kind::Kind;
use scanner::Scanner;

/// Reads a list and appends its prefixes to `out`, in file order. Entries with an expiry go to
/// [`Summary::expiring`] instead. On error `out` is left as it was.
///
/// Prefixes already in `out` count against [`MAX_ENTRIES`], but duplicates do not. Duplicates are
/// appended like any entry until `out` reaches the limit. Then this list's are dropped.
pub fn read(
    input: impl std::io::Read,
    options: &Options,
    out: &mut Vec<Prefix>,
) -> Result<Summary, Error> {
    options.check().map_err(Error::whole)?;
    let mut collector = Collector::new(options, out, MAX_ENTRIES);
    let outcome = input::unpack(input, options.format, MAX_LIST_BYTES, |list| {
        read_entries(list, options, &mut collector)
    });
    collector.finish(outcome)
}

fn read_entries(
    input: impl std::io::Read,
    options: &Options,
    collector: &mut Collector,
) -> Result<(), Error> {
    if options.format == Format::Mmdb {
        return mmdb::read(input, collector);
    }
    let scanner = &mut Scanner::new(input::decode(input)?);
    match options.format {
        Format::Rir => return rir::read(scanner, collector),
        _ if options.column.is_some() || options.selects() => {
            return table::read(scanner, options, collector);
        }
        Format::Words => return words::read(scanner, collector),
        _ => {}
    }
    match kind::detect(scanner, collector)? {
        Kind::Rows => rows::read(scanner, options.format, collector),
        Kind::Ipset => ipset::read(scanner, collector),
        Kind::Nft => nft::read(scanner, collector),
        Kind::Json => json::read(scanner, options.json_field.as_deref(), collector),
        Kind::Markup => collector.web_page(scanner.line()),
        Kind::NeedsFormat(what, option) => {
            Err(Error::at(scanner.line(), format!("this is {what}: use {option}")))
        }
    }
}
