//! One reader for each format of list, and the choice among them.

mod hosts;
mod ipset;
mod json;
mod mmdb;
mod nft;
mod rir;
mod rows;
mod table;
mod words;

use crate::error::{Error, Result};
use std::io::Read;

use crate::collector::Collector;
use crate::input::scanner::Scanner;
use crate::syntax::kind::{self, Kind};
use crate::{Format, Options, input};

pub(crate) fn read(input: impl Read, options: &Options, collector: &mut Collector) -> Result {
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
