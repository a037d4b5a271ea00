//! Reads the list files of a set in the config.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_lists::{MAX_ENTRIES, Options, Prefix};

use super::files::Files;
use xdpd_policy::error::{Error, Result, bail, error, one_line};
use xdpd_policy::{Entries, List, Name, Oversight, SetConfig, Widths};

/// Appends one list to `prefixes`, and returns its warnings.
pub fn read_list(
    input: impl Read,
    options: &Options,
    (widths, oversight): (Widths, Oversight),
    prefixes: &mut Vec<Prefix>,
) -> Result<Vec<String>> {
    let summary =
        xdpd_lists::read(input, options, prefixes).map_err(|cause| error!(Invalid, "{cause}"))?;
    let (mut warnings, timed) = (summary.warnings, summary.expiring.len());
    if timed > 0 {
        warnings.push(format!(
            "ignored the expiry of {timed} entries; only `xdpctl set load` keeps it"
        ));
        prefixes.extend(summary.expiring.iter().map(|&(prefix, _)| prefix));
    }
    let before = prefixes.len();
    // A wide prefix with host bits is probably a truncated line, so check it more strictly.
    let check = |prefix: &Prefix| match oversight {
        Oversight::List if summary.wide_with_host_bits.contains(prefix) => {
            widths.check(*prefix, Oversight::SingleEntry)
        }
        _ => widths.check(*prefix, oversight),
    };
    if options.skip_invalid {
        prefixes.retain(|prefix| check(prefix).is_ok());
    } else {
        prefixes.iter().try_for_each(check)?;
    }
    let too_wide = before - prefixes.len();
    if too_wide > 0 {
        warnings.push(format!("skipped {too_wide} entries that are too wide"));
    }
    if too_wide as u64 >= summary.entries + timed as u64 && !options.allow_empty {
        bail!(Invalid, "every entry is too wide; see min_prefix4 and min_prefix6");
    }
    Ok(warnings)
}

/// Reads a set's entries. `others` is the number of entries in the sets read before it.
pub fn read_set(
    name: &Name,
    config: &SetConfig,
    others: usize,
    files: &dyn Files,
    warnings: &mut Vec<String>,
) -> Result<Entries> {
    let source = |path: &Path| format!("set {name}: {}", one_line(&path.display().to_string()));
    let missing = |path: &Path, cause: &dyn std::fmt::Display| -> Error {
        error!(Invalid, "{}: {cause}", source(path)).at(&["sets", name, "files"])
    };
    let mut paths = Vec::new();
    for pattern in &config.files {
        let found = files.expand(pattern).map_err(|cause| missing(pattern, &cause))?;
        if found.is_empty() && !config.options.allow_empty {
            return Err(missing(pattern, &"no file matches; allow_empty = true accepts that"));
        }
        paths.extend(found);
    }
    let mut prefixes = Vec::new();
    for path in paths.iter().unique() {
        let file = files.open(path).map_err(|cause| missing(path, &cause))?;
        let read =
            read_list(file, &config.options, (config.widths, Oversight::Trusted), &mut prefixes);
        let own = read.map_err(|cause| cause.prefixed(source(path)))?;
        warnings.extend(own.iter().map(|warning| format!("{}: {warning}", source(path))));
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
