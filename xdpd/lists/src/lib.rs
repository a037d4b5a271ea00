//! Address prefixes, and the reader for the lists that xdpd and xdpctl load.
//!
//! A list streams through `input`, then through its reader in `formats`, into the `collector`.

mod collector;
mod error;
mod formats;
mod input;
mod options;
mod paths;
mod syntax;
mod values;

pub use collector::Summary;
pub use error::{Error, quote};
pub use input::encoding::decode_text;
pub use options::{Asn, Column, Country, Format, MAX_ENTRIES, MAX_LIST_BYTES, Options};
pub use paths::{expand, is_glob};
pub use values::block::Block;
pub use values::prefix::{Family, Prefix};

use collector::Collector;

/// Reads a list and appends its prefixes to `out`, in file order. Entries with an expiry go to
/// [`Summary::expiring`] instead. On error `out` is left as it was.
///
/// Distinct prefixes count against [`MAX_ENTRIES`], including those already in `out`. Duplicates
/// are appended too, until `out` reaches the limit. Then this list's duplicates are removed.
pub fn read(
    input: impl std::io::Read,
    options: &Options,
    out: &mut Vec<Prefix>,
) -> Result<Summary, Error> {
    options.check().map_err(Error::whole)?;
    let mut collector = Collector::new(options, out, MAX_ENTRIES);
    let outcome = input::unpack(input, options.format, MAX_LIST_BYTES, |list| {
        formats::read(list, options, &mut collector)
    });
    collector.finish(outcome)
}
