//! Reads a database of version 1, which stored the config as TOML text and had no holders.
//!
//! Opening changes nothing, so that it works on a full disk. The first save migrates.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, params};
use serde::Deserialize;
use xdpd_policy::{DeviceName, Digest, Holder, Layers, Name, Policy};

use super::blobs::Blobs;
use super::edits::put_rows;
use super::generation::{put_list, runtime_layer};
use crate::config::Source;
use crate::store::database::StoreResult;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    config_path: PathBuf,
    config_base_dir: PathBuf,
    config_text: Digest,
    runtime: Runtime,
    file_lists: BTreeMap<Name, Digest>,
    runtime_lists: BTreeMap<Name, Digest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Runtime {
    policy: Policy,
    detached: BTreeSet<DeviceName>,
}

pub fn read(db: &Connection, blobs: &mut Blobs, generation: u32) -> StoreResult<Option<Layers>> {
    let sql = "SELECT document FROM generations WHERE generation = ?";
    let json = db.query_row(sql, [generation], |row| row.get::<_, String>(0)).optional()?;
    let Some(document) = json.as_deref().map(serde_json::from_str::<Document>).transpose()? else {
        return Ok(None);
    };
    let text = String::from_utf8(blobs.read(db, document.config_text)?)
        .map_err(|_| "the stored config is not text")?;
    let source = Source { path: document.config_path, base_dir: document.config_base_dir };
    let layers = source.parse_unchecked(text.into());
    let mut layers = layers.map_err(|cause| format!("the stored {cause}"))?;
    let (Runtime { policy, detached }, operator) = (document.runtime, Holder::operator());
    layers.runtime = runtime_layer(policy, std::iter::repeat(operator.clone()), detached);

    let sql = "SELECT prefix, removed, expires_at, NULL, NULL FROM edits WHERE generation = ? AND set_name = ?";
    let held = [(Holder::file(), document.file_lists), (operator, document.runtime_lists)];
    for (holder, lists) in held {
        for (set, digest) in lists {
            let read_edits = |entries: &mut _| {
                put_rows(db.prepare(sql)?.query(params![generation, &*set])?, entries)
            };
            put_list(&mut layers, &set, holder, blobs.read_list(db, digest)?, read_edits)?;
        }
    }
    Ok(Some(layers))
}

/// Recreates the generations' tables empty, for the same transaction to fill. The blobs stay.
pub fn migrate(db: &Connection) -> rusqlite::Result<()> {
    db.execute_batch("DROP TABLE generations; DROP TABLE edits")?;
    db.execute_batch(include_str!("../generations.sql"))
}
