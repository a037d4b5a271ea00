//! Reads a trial config with its drop-ins and lists, since the daemon opens no file for a client.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use xdpd_proto::v1::{ListPiece, TrialConfig};

use crate::failure::{Failure, Result};

/// The config travels in one message of at most 4 MiB.
const MAX_CONFIG_BYTES: usize = 4_000_000;
const MAX_LIST_BYTES: usize = 256 << 20;
const BYTES_PER_PIECE: usize = 1 << 20;

pub fn read(path: &Path) -> Result<(TrialConfig, Vec<ListPiece>)> {
    let limit = "a config to try may have 4 MB; move its sets' entries into list files";
    let text = read_file(path, MAX_CONFIG_BYTES, limit)?;
    let dir = path.parent().unwrap_or(Path::new(""));
    let mut files = Files { dir, pieces: Vec::new(), room: MAX_LIST_BYTES };
    let (drop_ins, mut lists) = named_in(&text, Path::new(""));
    for pattern in drop_ins {
        // Treat a missing folder as empty, as the daemon does.
        for file in files.expand(&pattern).unwrap_or_default() {
            let text = files.send(&pattern, &file)?;
            lists.extend(named_in(&text, file.parent().unwrap_or(Path::new(""))).1);
        }
    }
    for pattern in lists {
        files.expand(&pattern)?.iter().try_for_each(|file| files.send(&pattern, file).map(drop))?;
    }
    Ok((TrialConfig { name: path.display().to_string(), text }, files.pieces))
}

/// Collects the files to send. Relative paths start at the config's folder.
struct Files<'a> {
    dir: &'a Path,
    pieces: Vec<ListPiece>,
    room: usize,
}

impl Files<'_> {
    fn expand(&self, pattern: &Path) -> Result<Vec<PathBuf>> {
        if !xdpd_lists::is_glob(pattern) {
            return Ok(vec![pattern.into()]);
        }
        let dir = std::path::absolute(Path::new(".").join(self.dir))?;
        let failed = |cause| Failure::cannot("read", pattern, cause);
        let found = xdpd_lists::expand(&dir.join(pattern)).map_err(failed)?;
        Ok(found.iter().map(|file| file.strip_prefix(&dir).unwrap_or(file).into()).collect())
    }

    fn send(&mut self, pattern: &Path, file: &Path) -> Result<Vec<u8>> {
        let limit = "the lists of a config to try may have 256 MiB in all";
        let bytes = read_file(&self.dir.join(file), self.room, limit)?;
        self.room -= bytes.len();
        // Send one piece even for an empty file, so that the daemon does not think it missing.
        let parts = bytes.chunks(BYTES_PER_PIECE).chain(bytes.is_empty().then_some(&[][..]));
        let [path, file] = [pattern, file].map(|name| name.to_string_lossy().into_owned());
        for contents in parts.map(Vec::from) {
            self.pieces.push(ListPiece { path: path.clone(), file: file.clone(), contents });
        }
        Ok(bytes)
    }
}

fn read_file(path: &Path, max_bytes: usize, limit: &str) -> Result<Vec<u8>> {
    let (failed, mut bytes) = (|cause| Failure::cannot("read", path, cause), Vec::new());
    let mut file = File::open(path).map_err(failed)?.take(max_bytes as u64 + 1);
    if file.read_to_end(&mut bytes).map_err(failed)? > max_bytes {
        return Err(Failure::Failed(format!("{} is too large: {limit}", path.display())));
    }
    Ok(bytes)
}

/// Returns the drop-ins and the lists that a config names. If the config does not parse, both are
/// empty, and the daemon will say what is wrong.
fn named_in(config: &[u8], folder: &Path) -> (BTreeSet<PathBuf>, BTreeSet<PathBuf>) {
    let text = xdpd_lists::decode_text(config).unwrap_or_default();
    let document: toml::Table = toml::from_str(&text).unwrap_or_default();
    let paths = |list: Option<&toml::Value>| {
        let texts = list.and_then(toml::Value::as_array).into_iter().flatten();
        texts.filter_map(|text| Some(folder.join(text.as_str()?))).collect::<BTreeSet<_>>()
    };
    let sets = document.get("sets").and_then(toml::Value::as_table).into_iter().flatten();
    (paths(document.get("include")), sets.flat_map(|(_, set)| paths(set.get("files"))).collect())
}
