//! Exports the file and runtime layers as one config file that loads back as the same policy. It
//! omits the guard's rules, secret tokens, and what feeds, CrowdSec and the fleet will resend.

use std::fmt::Write;
use std::path::Path;

use itertools::Itertools;
use xdpd_lists::{Format, Options};

use super::schema::{Document, EntryTable, InlineEntry, MAX_BYTES, SetSection, VERSION};
use xdpd_policy::error::{Context, Error, Result, error};
use xdpd_policy::{
    AddressMatch, Addresses, Crowdsec, Entry, Guard, Holder, Layer, Layers, Policy, Set, SetConfig,
    Time, Url,
};

/// The fewest bytes that an entry takes in the file: `"::1", `.
const MIN_ENTRY_BYTES: usize = 7;
const LIST_PIECE: usize = 16_384;

/// Passes `emit` a file name (empty for the config) and a piece of text, until it returns false.
/// With `lists_dir`, runtime entries that never expire go to one list file per set.
pub fn export(
    layers: &Layers,
    policy: &Policy,
    lists_dir: Option<&Path>,
    redact: fn(&Url) -> Url,
    mut emit: impl FnMut(&str, &str) -> bool,
) -> Result<()> {
    let rules = policy.rules[policy.guard_rules()..].iter();
    let mut document = Document {
        version: Some(VERSION),
        interfaces: policy.interfaces.clone(),
        pools: policy.pools.clone(),
        forwards: policy.forwards.clone(),
        rules: rules.filter(|rule| rule.holder != *Holder::fleet()).cloned().collect(),
        guard: Guard { webhook: policy.guard.webhook.as_ref().map(redact), ..policy.guard.clone() },
        sflow: policy.sflow.clone(),
        api: layers.file.api.clone(),
        fleet: layers.file.fleet.clone(),
        include: Vec::new(),
        sets: Default::default(),
    };
    let mut room = MAX_BYTES / MIN_ENTRY_BYTES;
    let mut lists = Vec::new();
    for (name, set) in &layers.sets {
        let mut section = file_section(set, redact);
        // A list file is read with its set's options, and some options cannot read a plain list.
        let reads_plainly =
            |config: &SetConfig| config.options.column.is_none() && !config.options.selects();
        let takes_a_list = matches!(section.format, Format::Auto | Format::Ranges | Format::Words)
            && set.config.as_deref().is_none_or(reads_plainly);
        let goes_to_list =
            |expiry: Option<Time>| lists_dir.is_some() && takes_a_list && expiry.is_none();
        let mut listed = false;
        for entry in local_entries(set) {
            if goes_to_list(entry.expires_at) {
                listed = true;
            } else {
                room = room.checked_sub(1).ok_or_else(too_large)?;
                section.entries.push(inline((entry.prefix, entry.expires_at)));
            }
        }
        if let Some(dir) = lists_dir.filter(|_| listed) {
            let file = format!("{name}.runtime.txt");
            if section.files.contains(&dir.join(&file)) {
                let cause =
                    format!("set {name} reads {file} from there, and would lose its entries");
                return Err(error!(Refused, "{cause}; export the lists to another folder"));
            }
            section.files.push(dir.join(&file));
            lists.push((file, set, section.format));
        }
        if !name.is_block() || section != SetSection::default() {
            document.sets.insert(name.clone(), section);
        }
    }
    let text = toml::to_string_pretty(&document).context("cannot write the config")?;
    if text.len() > MAX_BYTES {
        return Err(too_large());
    }

    for (file, set, format) in lists {
        let lasting = local_entries(set).filter(|entry| entry.expires_at.is_none());
        for piece in &lasting.chunks(LIST_PIECE) {
            let mut lines = String::new();
            for prefix in piece.map(|entry| entry.prefix) {
                let written = match format {
                    Format::Ranges => {
                        writeln!(lines, "{},{}", prefix.address(), prefix.last_host())
                    }
                    _ => writeln!(lines, "{prefix}"),
                };
                written.context("cannot write a list")?;
            }
            if !emit(&file, &lines) {
                return Ok(());
            }
        }
    }
    let lines = text.split_inclusive('\n').chunks(LIST_PIECE);
    lines.into_iter().all(|piece| emit("", &piece.collect::<String>()));
    Ok(())
}

fn local_entries(set: &Set) -> impl Iterator<Item = Entry<'_>> {
    set.entries().filter(|entry| entry.layer == Layer::Runtime && !entry.holder.is_a_source())
}

fn too_large() -> Error {
    error!(
        Exhausted,
        "the export would be over the limit of 16 MiB for a config; \
         use `xdpctl export --lists DIR`, which writes the entries as lists"
    )
}

fn inline((prefix, expires_at): (xdpd_lists::Prefix, Option<Time>)) -> InlineEntry {
    InlineEntry(EntryTable { prefix: Addresses(prefix.into()), expires_at })
}

fn file_section(set: &Set, redact: fn(&Url) -> Url) -> SetSection {
    let Some(config) = &set.config else { return SetSection::default() };
    let in_force = config.inline.iter().filter(|(prefix, _)| set.file.get(*prefix).is_some());
    let blocks = config.exclude.iter().map(|&prefix| AddressMatch::Block(prefix.into()));
    let Options { format, skip_invalid, allow_empty, json_field, column, countries, asns } =
        config.options.clone();
    SetSection {
        files: config.files.clone(),
        urls: config.feeds.urls.iter().map(redact).collect(),
        refresh: config.feeds.refresh,
        headers_file: config.feeds.headers_file.clone(),
        max_shrink: config.max_shrink,
        format,
        column,
        countries: countries.into_iter().collect(),
        asns: asns.into_iter().collect(),
        skip_invalid,
        allow_empty,
        json_field,
        min_prefix4: config.widths.min_prefix4,
        min_prefix6: config.widths.min_prefix6,
        exclude: blocks.chain(config.exclude_sets.iter().cloned().map(AddressMatch::Set)).collect(),
        entries: in_force.copied().map(inline).collect(),
        crowdsec: config.crowdsec.clone().map(|api| Crowdsec { url: redact(&api.url), ..api }),
    }
}
