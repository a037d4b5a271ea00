//! The file's layer as it is stored: what the config came to, so that it is never parsed again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xdpd_lists::{Format, Options, Prefix};
use xdpd_policy::{ApiConfig, FileLayer, Layers, Name, Policy, SetConfig, Time};

use super::failure::{Failure, StoreResult};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<'a> {
    path: PathBuf,
    base_dir: PathBuf,
    /// Only to tell whether the file has changed, and to give errors a line number.
    text: Cow<'a, str>,
    policy: Cow<'a, Policy>,
    api: Option<ApiConfig>,
    sets: BTreeMap<Name, StoredSet>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSet {
    files: Vec<PathBuf>,
    has_ranges: bool,
    skip_invalid: bool,
    allow_empty: bool,
    json_field: Option<String>,
    min_prefix4: u8,
    min_prefix6: u8,
    exclude: Vec<String>,
    inline: Vec<(String, Option<Time>)>,
}

pub fn to_json(layers: &Layers) -> StoreResult<String> {
    let FileLayer { path, base_dir, text, policy, api } = &*layers.file;
    let sets = layers
        .sets
        .iter()
        .filter_map(|(name, it)| Some((name.clone(), stored(it.config.as_ref()?))));
    Ok(serde_json::to_string(&Document {
        path: path.clone(),
        base_dir: base_dir.clone(),
        text: Cow::Borrowed(text),
        policy: Cow::Borrowed(policy),
        api: api.clone(),
        sets: sets.collect(),
    })?)
}

/// The sets come back without entries.
pub fn from_json(json: &str) -> StoreResult<Layers> {
    let Document { path, base_dir, text, policy, api, sets } = serde_json::from_str(json)?;
    let file = FileLayer { path, base_dir, text: text.into(), policy: policy.into_owned(), api };
    let mut layers = Layers { file: Arc::new(file), ..Layers::default() };
    for (name, set) in sets {
        layers.sets.entry(name).or_default().config = Some(Arc::new(restored(set)?));
    }
    Ok(layers)
}

fn stored(config: &SetConfig) -> StoredSet {
    let SetConfig { files, options, inline, exclude, min_prefix4, min_prefix6 } = config.clone();
    let Options { format, skip_invalid, allow_empty, json_field } = options;
    StoredSet {
        files,
        has_ranges: match format {
            Format::Auto => false,
            Format::Ranges => true,
        },
        skip_invalid,
        allow_empty,
        json_field,
        min_prefix4,
        min_prefix6,
        exclude: exclude.iter().map(Prefix::to_string).collect(),
        inline: inline.iter().map(|(prefix, expiry)| (prefix.to_string(), *expiry)).collect(),
    }
}

fn restored(set: StoredSet) -> StoreResult<SetConfig> {
    let StoredSet {
        files, skip_invalid, allow_empty, json_field, min_prefix4, min_prefix6, ..
    } = set;
    let format = if set.has_ranges { Format::Ranges } else { Format::Auto };
    let inline = set.inline.iter().map(|(text, expiry)| Ok((prefix(text)?, *expiry)));
    Ok(SetConfig {
        files,
        options: Options { format, skip_invalid, allow_empty, json_field },
        inline: inline.collect::<StoreResult<_>>()?,
        exclude: set.exclude.iter().map(|text| prefix(text)).collect::<StoreResult<_>>()?,
        min_prefix4,
        min_prefix6,
    })
}

fn prefix(text: &str) -> StoreResult<Prefix> {
    let block = text.parse::<xdpd_lists::Block>().map_err(Failure::Content)?;
    block.prefixes().next().ok_or_else(|| Failure::Content("a stored prefix is empty".into()))
}
