//! Checks a parsed config, and turns it into the file's layer.

use std::path::Path;
use std::sync::Arc;

use xdpd_lists::Format;
use xdpd_policy::criteria::aggregated;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{FileLayer, Layers, Policy, SetConfig};

use super::schema::{Document, InlineEntry, ListFormat, SetSection};

/// What each part can get wrong by itself. Returns the warnings.
pub fn check(document: &Document) -> Result<Vec<String>> {
    document.rules.iter().try_for_each(|rule| rule.validate())?;
    document.api.iter().try_for_each(|api| api.validate())?;
    let mut warnings: Vec<_> =
        document.rules.iter().flat_map(|it| it.host_bit_warnings()).collect();
    for (name, section) in &document.sets {
        check_set(section)
            .map_err(|cause| cause.prefixed(format!("set {name}")).at(&["sets", name]))?;
        let blocks = section.entries.iter().map(|entry| &entry.0.prefix).chain(&section.exclude);
        let cleared = blocks.filter(|block| block.0.cleared_host_bits());
        warnings.extend(
            cleared.map(|it| format!("set {name}: host bits were cleared, which gives {it}")),
        );
    }
    Ok(warnings)
}

fn check_set(section: &SetSection) -> Result<()> {
    let SetSection { min_prefix4, min_prefix6, .. } = *section;
    for (key, value, most) in [("min_prefix4", min_prefix4, 32), ("min_prefix6", min_prefix6, 128)]
    {
        if value > most {
            return Err(error!(Invalid, "{key} is at most {most}").at(&[key]));
        }
    }
    let widths = SetConfig { min_prefix4, min_prefix6, ..SetConfig::default() };
    let mut prefixes = section.entries.iter().flat_map(|entry| entry.0.prefix.0.prefixes());
    prefixes
        .try_for_each(|prefix| widths.check_width(prefix).map_err(|cause| cause.at(&["entries"])))
}

/// The sets come back without entries.
pub fn layers(document: Document, path: &Path, base_dir: &Path, text: Arc<str>) -> Layers {
    let Document { interfaces, sets, pools, forwards, rules, guard, sflow, mut api, .. } = document;
    for path in api.iter_mut().flat_map(|api| [&mut api.cert, &mut api.key, &mut api.client_ca]) {
        *path = base_dir.join(&path);
    }
    let policy = Policy { interfaces, pools, forwards, rules, guard, sflow, ..Policy::default() };
    let file = FileLayer { path: path.into(), base_dir: base_dir.into(), text, policy, api };
    let mut layers = Layers { file: Arc::new(file), ..Layers::default() };
    for (name, section) in sets {
        layers.sets.entry(name).or_default().config = Some(Arc::new(set_config(section, base_dir)));
    }
    layers
}

fn set_config(section: SetSection, base_dir: &Path) -> SetConfig {
    let inline = section.entries.iter().flat_map(|InlineEntry(entry)| {
        entry.prefix.0.prefixes().map(|prefix| (prefix, entry.expires_at))
    });
    SetConfig {
        files: section.files.iter().map(|path| base_dir.join(path)).collect(),
        inline: inline.take(xdpd_lists::MAX_ENTRIES + 1).collect(),
        exclude: aggregated(section.exclude.iter().flat_map(|it| it.0.prefixes()).collect()),
        min_prefix4: section.min_prefix4,
        min_prefix6: section.min_prefix6,
        options: xdpd_lists::Options {
            format: match section.format {
                ListFormat::Auto => Format::Auto,
                ListFormat::Ranges => Format::Ranges,
            },
            skip_invalid: section.skip_invalid,
            allow_empty: section.allow_empty,
            json_field: section.json_field,
        },
    }
}
