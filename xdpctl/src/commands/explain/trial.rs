//! Reads a config that is to be tried, and its lists: the daemon opens no file for a client.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use xdpd_proto::v1::{ListPiece, TrialConfig};

use crate::failure::{Failure, Result};

/// It travels in one message, of at most 4 MiB.
const MOST_CONFIG_BYTES: usize = 4_000_000;
const MOST_LIST_BYTES: usize = 256 << 20;
const BYTES_PER_PIECE: usize = 1 << 20;

pub fn read(path: &Path) -> Result<(TrialConfig, Vec<ListPiece>)> {
    let limit = "a config to try may have 4 MB; move its sets' entries into list files";
    let text = read_file(path, MOST_CONFIG_BYTES, limit)?;
    let (mut pieces, mut room) = (Vec::new(), MOST_LIST_BYTES);
    for list in list_paths(&text) {
        let file = path.parent().unwrap_or(Path::new("")).join(&list);
        let bytes = read_file(&file, room, "the lists of a config to try may have 256 MiB in all")?;
        room -= bytes.len();
        // An empty list still takes a piece, to tell it from a missing one.
        let parts = bytes.chunks(BYTES_PER_PIECE).chain(bytes.is_empty().then_some(&[][..]));
        pieces.extend(parts.map(|part| ListPiece { path: list.clone(), contents: part.into() }));
    }
    Ok((TrialConfig { name: path.display().to_string(), text }, pieces))
}

fn read_file(path: &Path, most: usize, limit: &str) -> Result<Vec<u8>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    match File::open(path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes)) {
        Ok(length) if length <= most => Ok(bytes),
        Ok(_) => Err(Failure::Failed(format!("{name} is too large: {limit}"))),
        Err(cause) => Err(Failure::Failed(format!("cannot read {name}: {cause}"))),
    }
}

/// A config that does not parse names none. The daemon will say what is wrong with it.
fn list_paths(config: &[u8]) -> BTreeSet<String> {
    let text = xdpd_lists::decode_text(config).unwrap_or_default();
    let document: toml::Table = toml::from_str(&text).unwrap_or_default();
    let sets = document.get("sets").and_then(toml::Value::as_table).into_iter().flatten();
    let files = sets.filter_map(|(_, set)| set.get("files")?.as_array()).flatten();
    files.filter_map(toml::Value::as_str).map(String::from).collect()
}
