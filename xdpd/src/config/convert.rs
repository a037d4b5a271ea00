//! Checks a parsed config, and turns it into the policy's file layer.

use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use xdpd_lists::{Block, Options};
use xdpd_policy::criteria::aggregated;
use xdpd_policy::error::{Result, error};
use xdpd_policy::{AddressMatch, Feeds, FileLayer, Layers, Oversight, Policy, SetConfig, Widths};

use super::schema::{Document, InlineEntry, SetSection};

/// The limit for one set. Each URL is a holder, and each edit of a set visits all its holders.
const MAX_URLS: usize = 64;

/// Checks one file's sections by themselves, and returns the warnings.
pub fn check(document: &Document) -> Result<Vec<String>> {
    document.rules.iter().try_for_each(|rule| rule.validate())?;
    document.api.iter().try_for_each(|api| api.validate())?;
    document.fleet.iter().try_for_each(|fleet| fleet.validate())?;
    let mut warnings: Vec<_> =
        document.rules.iter().flat_map(|rule| rule.host_bit_warnings()).collect();
    for (name, section) in &document.sets {
        check_set(section)
            .map_err(|cause| cause.prefixed(format!("set {name}")).at(&["sets", name]))?;
        let blocks = section.entries.iter().map(|entry| entry.0.prefix.0).chain(excluded(section));
        let cleared = blocks.filter(|block| block.cleared_host_bits());
        warnings.extend(
            cleared.map(|block| format!("set {name}: host bits were cleared, which gives {block}")),
        );
    }
    Ok(warnings)
}

fn check_set(section: &SetSection) -> Result<()> {
    let refuse_if = |is_wrong: bool, key: &str, cause: &str| match is_wrong {
        true => Err(error!(Invalid, "{key} {cause}").at(&[key])),
        false => Ok(()),
    };
    let SetSection { min_prefix4, min_prefix6, ref urls, .. } = *section;
    refuse_if(min_prefix4 > Some(32), "min_prefix4", "is at most 32")?;
    refuse_if(min_prefix6 > Some(128), "min_prefix6", "is at most 128")?;
    refuse_if(urls.len() > MAX_URLS, "urls", &format!("takes at most {MAX_URLS}; use two sets"))?;
    refuse_if(!urls.iter().map(ToString::to_string).all_unique(), "urls", "has one twice")?;
    let in_vain = "is for urls, and the set has none; add them, or remove it";
    refuse_if(urls.is_empty() && section.refresh.is_some(), "refresh", in_vain)?;
    refuse_if(urls.is_empty() && section.headers_file.is_some(), "headers_file", in_vain)?;
    let has_lists = !urls.is_empty() || !section.files.is_empty();
    let in_vain = "chooses from files or urls, and the set has none; xdpd ships no database";
    refuse_if(!has_lists && !section.countries.is_empty(), "countries", in_vain)?;
    refuse_if(!has_lists && !section.asns.is_empty(), "asns", in_vain)?;
    options(section).check().map_err(|cause| error!(Invalid, "{cause}").at(&["format"]))?;
    let widths = Widths { min_prefix4, min_prefix6 };
    let mut prefixes = section.entries.iter().flat_map(|entry| entry.0.prefix.0.prefixes());
    prefixes.try_for_each(|prefix| {
        widths.check(prefix, Oversight::Trusted).map_err(|cause| cause.at(&["entries"]))
    })
}

/// Refuses two sets that share a CrowdSec API key. CrowdSec keeps one stream position per key, so
/// each set would get only some of the decisions.
pub fn check_bouncers(document: &Document) -> Result<()> {
    let bouncers =
        document.sets.iter().filter_map(|(name, set)| Some((name, set.crowdsec.as_ref()?)));
    let mut sharing = bouncers.duplicates_by(|(_, crowdsec)| &crowdsec.key_file);
    let Some((name, _)) = sharing.next() else { return Ok(()) };
    let cause = "another set has this key_file; add a bouncer for each with cscli";
    Err(error!(Invalid, "set {name}: {cause}").at(&["sets", name, "crowdsec"]))
}

/// Resolves the document's relative paths against `folder`.
pub fn anchor(document: &mut Document, folder: &Path) {
    let api =
        document.api.iter_mut().flat_map(|api| [&mut api.cert, &mut api.key, &mut api.client_ca]);
    let fleet = document.fleet.iter_mut();
    let fleet = fleet.flat_map(|fleet| {
        [&mut fleet.ca, &mut fleet.cert, &mut fleet.key, &mut fleet.password_file]
    });
    let sets = document.sets.values_mut().flat_map(|set| {
        let key_file = set.crowdsec.as_mut().map(|crowdsec| &mut crowdsec.key_file);
        set.files.iter_mut().chain(&mut set.headers_file).chain(key_file)
    });
    for path in api.chain(fleet.flatten()).chain(sets).chain(&mut document.include) {
        *path = folder.join(&path);
    }
}

/// Builds the layers. `file` gives the paths and texts. The sets come back without entries.
pub fn layers(document: Document, file: FileLayer) -> Layers {
    let Document {
        interfaces,
        sets,
        pools,
        forwards,
        rules,
        guard,
        sflow,
        api,
        fleet,
        version: _,
        include: _,
    } = document;
    let policy = Policy { interfaces, pools, forwards, rules, guard, sflow, ..Policy::default() };
    let file = Arc::new(FileLayer { policy, api, fleet, ..file });
    let mut layers = Layers { file, ..Layers::default() };
    for (name, section) in sets {
        layers.sets.entry(name).or_default().config = Some(Arc::new(set_config(section)));
    }
    layers
}

fn excluded(section: &SetSection) -> impl Iterator<Item = Block> {
    section.exclude.iter().filter_map(|excluded| match excluded {
        AddressMatch::Block(block) => Some(*block),
        AddressMatch::Set(_) => None,
    })
}

fn options(section: &SetSection) -> Options {
    Options {
        format: section.format,
        skip_invalid: section.skip_invalid,
        allow_empty: section.allow_empty,
        json_field: section.json_field.clone(),
        column: section.column.clone(),
        countries: section.countries.to_vec(),
        asns: section.asns.to_vec(),
    }
}

fn set_config(section: SetSection) -> SetConfig {
    let inline = section.entries.iter().flat_map(|InlineEntry(entry)| {
        entry.prefix.0.prefixes().map(|prefix| (prefix, entry.expires_at))
    });
    let SetSection { min_prefix4, min_prefix6, refresh, max_shrink, .. } = section;
    SetConfig {
        inline: inline.take(xdpd_lists::MAX_ENTRIES + 1).collect(),
        exclude: aggregated(excluded(&section).flat_map(Block::prefixes).collect()),
        exclude_sets: section.exclude.iter().filter_map(AddressMatch::set).cloned().collect(),
        widths: Widths { min_prefix4, min_prefix6 },
        max_shrink,
        options: options(&section),
        files: section.files,
        feeds: Feeds { urls: section.urls, refresh, headers_file: section.headers_file },
        crowdsec: section.crowdsec,
    }
}
