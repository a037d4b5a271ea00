//! Stores one version of both layers, and reads it back.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};
use xdpd_lists::Prefix;

use super::blobs::{self, Blobs};
use super::{Failure, StoreResult};
use crate::config::{self, Source};
use crate::policy::{Digest, Edit, Entries, Layers, List, Name, RuntimeLayer, Time};

/// All but the entries, as JSON. The file is kept as its text, and read again like any config.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    config_path: PathBuf,
    config_base_dir: PathBuf,
    config_text: Digest,
    runtime: Arc<RuntimeLayer>,
    file_lists: BTreeMap<Name, Digest>,
    runtime_lists: BTreeMap<Name, Digest>,
}

type Lists<'a> = Vec<(&'a Name, &'a Arc<List>)>;

/// The lists of the file's sets, and those of the runtime ones.
pub fn lists(layers: &Layers) -> [Lists<'_>; 2] {
    let sets = || layers.sets.iter();
    [
        sets()
            .filter(|(_, set)| set.config.is_some())
            .map(|(name, set)| (name, set.file.list()))
            .collect(),
        sets()
            .filter(|(_, set)| set.in_runtime)
            .map(|(name, set)| (name, set.runtime.list()))
            .collect(),
    ]
}

fn digests(layers: &Layers) -> [BTreeMap<Name, Digest>; 2] {
    lists(layers).map(|all| all.iter().map(|&(name, list)| (name.clone(), list.digest())).collect())
}

/// Writes what differs from `old`, which is what the database holds.
pub fn write(
    db: &Connection,
    blobs: &mut Blobs,
    generation: u32,
    old: Option<&Layers>,
    new: Option<&Layers>,
) -> StoreResult<()> {
    let Some(new) = new else {
        if old.is_some() {
            db.execute("DELETE FROM generations WHERE generation = ?", [generation])?;
            db.execute("DELETE FROM edits WHERE generation = ?", [generation])?;
        }
        return Ok(());
    };
    if old.is_none_or(|old| !new.resolves_like(old) || digests(old) != digests(new)) {
        for (_, list) in lists(new).concat() {
            blobs.write(db, list.digest(), list.packed())?;
        }
        let config_text = blobs::digest(new.file.text.as_bytes());
        blobs.write(db, config_text, [new.file.text.as_bytes().to_vec()].into_iter())?;
        let [file_lists, runtime_lists] = digests(new);
        let document = Document {
            config_path: new.file.path.clone(),
            config_base_dir: new.file.base_dir.clone(),
            config_text,
            runtime: new.runtime.clone(),
            file_lists,
            runtime_lists,
        };
        let document = serde_json::to_string(&document)?;
        db.execute("REPLACE INTO generations VALUES (?, ?)", params![generation, document])?;
    }

    let none = Entries::default();
    let old_sets = old.map(|old| &old.sets);
    let gone = old_sets.into_iter().flat_map(|sets| sets.keys());
    for name in new.sets.keys().chain(gone.filter(|name| !new.sets.contains_key(*name))) {
        let before = old_sets.and_then(|sets| sets.get(name)).map_or(&none, |set| &set.runtime);
        let after = new.sets.get(name).map_or(&none, |set| &set.runtime);
        for (prefix, edit) in after.edits_since(before) {
            write_edit(db, generation, name, prefix, edit)?;
        }
    }
    Ok(())
}

fn write_edit(
    db: &Connection,
    generation: u32,
    set: &str,
    prefix: Prefix,
    edit: Option<Edit>,
) -> rusqlite::Result<usize> {
    let mut packed = Vec::new();
    prefix.pack(&mut packed);
    let (removed, expiry) = match edit {
        Some(Edit::Added(expiry)) => (false, expiry.map(Time::millis)),
        Some(Edit::Removed) => (true, None),
        None => {
            let sql = "DELETE FROM edits WHERE generation = ? AND set_name = ? AND prefix = ?";
            return db.prepare_cached(sql)?.execute(params![generation, set, packed]);
        }
    };
    db.prepare_cached("REPLACE INTO edits VALUES (?, ?, ?, ?, ?)")?
        .execute(params![generation, set, packed, removed, expiry])
}

pub fn read(db: &Connection, blobs: &mut Blobs, generation: u32) -> StoreResult<Option<Layers>> {
    let sql = "SELECT document FROM generations WHERE generation = ?";
    let Some(document): Option<String> =
        db.query_row(sql, [generation], |row| row.get(0)).optional()?
    else {
        return Ok(None);
    };
    let document: Document = serde_json::from_str(&document)?;
    let text = String::from_utf8(blobs.read(db, document.config_text)?)
        .map_err(|_| Failure::Content("the stored config is not text".into()))?;
    let source = Source { path: document.config_path, base_dir: document.config_base_dir };
    let parsed = source.parse(text.into());
    let mut layers =
        parsed.map_err(|cause| Failure::Content(format!("the stored {cause}")))?.layers;
    layers.runtime = document.runtime;

    for (name, set) in &mut layers.sets {
        if let Some(settings) = &set.config {
            let digest = document.file_lists.get(name);
            let digest =
                digest.ok_or_else(|| Failure::Content(format!("set {name} has no list")))?;
            set.file = config::with_inline(settings, blobs.read_list(db, *digest)?);
        }
    }
    for (name, digest) in document.runtime_lists {
        let mut entries = Entries::from(blobs.read_list(db, digest)?);
        read_edits(db, generation, &name, &mut entries)?;
        let set = layers.sets.entry(name).or_default();
        (set.in_runtime, set.runtime) = (true, entries);
    }
    layers.resolve().map_err(|cause| Failure::Content(cause.message))?;
    Ok(Some(layers))
}

fn read_edits(
    db: &Connection,
    generation: u32,
    set: &str,
    entries: &mut Entries,
) -> StoreResult<()> {
    let sql = "SELECT prefix, removed, expires_at FROM edits WHERE generation = ? AND set_name = ?";
    let mut query = db.prepare(sql)?;
    let mut rows = query.query(params![generation, set])?;
    while let Some(row) = rows.next()? {
        let prefix = Prefix::unpack(&mut &row.get::<_, Vec<u8>>(0)?[..]);
        let prefix =
            prefix.ok_or_else(|| Failure::Content(format!("set {set} has a bad entry")))?;
        let expiry = row.get::<_, Option<i64>>(2)?.map(Time::from_millis);
        entries.put(prefix, if row.get(1)? { Edit::Removed } else { Edit::Added(expiry) });
    }
    Ok(())
}
