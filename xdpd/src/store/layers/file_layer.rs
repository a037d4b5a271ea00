//! Stores the config file's layer as JSON, so that its TOML never has to be parsed again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xdpd_lists::{Options, Prefix};
use xdpd_policy::{
    ApiConfig, Crowdsec, Feeds, FileLayer, Fleet, Layers, Name, Policy, SetConfig, Share, Time,
    Widths,
};

use crate::store::database::StoreResult;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<'a> {
    path: PathBuf,
    base_dir: PathBuf,
    /// Only to tell whether the file has changed, and to give errors a line number.
    text: Cow<'a, str>,
    drop_ins: Cow<'a, [(PathBuf, Arc<str>)]>,
    policy: Cow<'a, Policy>,
    api: Option<ApiConfig>,
    fleet: Option<Fleet>,
    sets: BTreeMap<Name, StoredSet>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSet {
    files: Vec<PathBuf>,
    options: Options,
    widths: Widths,
    max_shrink: Option<Share>,
    feeds: Feeds,
    crowdsec: Option<Crowdsec>,
    exclude: Vec<String>,
    exclude_sets: Vec<Name>,
    inline: Vec<(String, Option<Time>)>,
}

pub fn to_json(layers: &Layers) -> StoreResult<String> {
    let FileLayer { path, base_dir, text, drop_ins, policy, api, fleet, missing: _ } =
        &*layers.file;
    let sets = layers.sets.iter();
    let sets = sets.filter_map(|(name, set)| Some((name.clone(), stored(set.config.as_ref()?))));
    Ok(serde_json::to_string(&Document {
        path: path.clone(),
        base_dir: base_dir.clone(),
        text: Cow::Borrowed(text),
        policy: Cow::Borrowed(policy),
        drop_ins: Cow::Borrowed(drop_ins),
        api: api.clone(),
        fleet: fleet.clone(),
        sets: sets.collect(),
    })?)
}

/// Reads the layer back. Its sets have their configs, but no entries yet.
pub fn from_json(json: &str) -> StoreResult<Layers> {
    let Document { path, base_dir, text, drop_ins, policy, api, fleet, sets } =
        serde_json::from_str(json)?;
    let (text, drop_ins, policy) = (text.into(), drop_ins.into_owned(), policy.into_owned());
    let file =
        FileLayer { path, base_dir, text, drop_ins, policy, api, fleet, missing: Vec::new() };
    let mut layers = Layers { file: Arc::new(file), ..Layers::default() };
    for (name, set) in sets {
        layers.sets.entry(name).or_default().config = Some(Arc::new(restored(set)?));
    }
    Ok(layers)
}

fn stored(config: &SetConfig) -> StoredSet {
    let SetConfig { files, options, exclude_sets, feeds, crowdsec, .. } = config.clone();
    let SetConfig { widths, max_shrink, .. } = *config;
    let exclude = config.exclude.iter().map(Prefix::to_string).collect();
    let inline = config.inline.iter().map(|(prefix, end)| (prefix.to_string(), *end)).collect();
    StoredSet { files, options, inline, exclude, exclude_sets, widths, max_shrink, feeds, crowdsec }
}

/// This names every field, so a new field of `SetConfig` fails the build until it is stored.
fn restored(set: StoredSet) -> StoreResult<SetConfig> {
    let inline = set.inline.iter().map(|(text, expiry)| Ok((prefix(text)?, *expiry)));
    Ok(SetConfig {
        exclude: set.exclude.iter().map(|text| prefix(text)).collect::<StoreResult<_>>()?,
        inline: inline.collect::<StoreResult<_>>()?,
        files: set.files,
        options: set.options,
        exclude_sets: set.exclude_sets,
        widths: set.widths,
        max_shrink: set.max_shrink,
        feeds: set.feeds,
        crowdsec: set.crowdsec,
    })
}

fn prefix(text: &str) -> StoreResult<Prefix> {
    Ok(text.parse::<xdpd_lists::Block>()?.prefixes().next().ok_or("a stored prefix is empty")?)
}
