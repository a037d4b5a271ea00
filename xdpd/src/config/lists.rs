//! Reads the lists that a set of the config file names.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use xdpd_lists::{MAX_ENTRIES, MAX_LIST_BYTES};

use xdpd_policy::error::{Error, Result, bail, error, one_line};
use xdpd_policy::{Entries, List, Name, SetConfig};

/// Opens a list by its path.
pub type Opener<'a> = &'a dyn Fn(&Path) -> io::Result<Box<dyn Read + 'a>>;

pub fn open_file<'a>(path: &Path) -> io::Result<Box<dyn Read + 'a>> {
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_LIST_BYTES {
        return Err(io::Error::other("it is over the limit of 1 GiB for a list; split it"));
    }
    Ok(Box::new(file))
}

/// `others` is how many entries the sets before this one have.
pub fn read_set(
    name: &Name,
    config: &SetConfig,
    others: usize,
    open: Opener<'_>,
    warnings: &mut Vec<String>,
) -> Result<Entries> {
    let mut prefixes = Vec::new();
    for path in &config.files {
        let source = format!("set {name}: {}", one_line(&path.display().to_string()));
        let invalid = |cause: &dyn std::error::Error| error!(Invalid, "{source}: {cause}");
        let file = open(path).map_err(|cause| invalid(&cause).at(&["sets", name, "files"]))?;
        let summary = xdpd_lists::read(file, &config.options, &mut prefixes)
            .map_err(|cause| invalid(&cause))?;
        warnings.extend(summary.warnings.iter().map(|warning| format!("{source}: {warning}")));
        let timed = summary.expiring.len();
        if timed > 0 {
            warnings.push(format!(
                "{source}: ignored the expiry of {timed} entries; only `xdpctl set load` keeps it"
            ));
            prefixes.extend(summary.expiring.iter().map(|&(prefix, _)| prefix));
        }
        let too_wide = config
            .enforce_width(&mut prefixes, |prefix| *prefix, config.options.skip_invalid)
            .map_err(|cause: Error| cause.prefixed(&source))?;
        if too_wide > 0 {
            warnings.push(format!("{source}: skipped {too_wide} entries that are too wide"));
        }
        if too_wide as u64 >= summary.entries + timed as u64 && !config.options.allow_empty {
            bail!(Invalid, "{source}: every entry is too wide; see min_prefix4 and min_prefix6");
        }
    }
    let lasting = config.inline.iter().filter(|(_, expiry)| expiry.is_none());
    prefixes.extend(lasting.map(|&(prefix, _)| prefix));
    let entries = config.with_inline(Arc::new(List::new(prefixes)));
    if others + entries.len() > MAX_ENTRIES {
        bail!(
            Exhausted,
            "set {name}: all sets together may hold {MAX_ENTRIES} entries; remove some"
        );
    }
    Ok(entries)
}
