//! Where a config's drop-ins and list files come from.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use xdpd_lists::MAX_LIST_BYTES;

pub trait Files {
    /// Expands a path's wildcards, in name order. A path without any is returned as it is.
    fn expand(&self, path: &Path) -> io::Result<Vec<PathBuf>>;
    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>>;
}

pub struct Disk;

impl Files for Disk {
    fn expand(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        xdpd_lists::expand(path)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_LIST_BYTES {
            return Err(io::Error::other("it is over the limit of 1 GiB for a list; split it"));
        }
        Ok(Box::new(file))
    }
}

/// The files that a client sent with a trial config. The daemon opens no local file for a client.
#[derive(Default)]
pub struct Sent(HashMap<PathBuf, BTreeMap<PathBuf, Vec<u8>>>);

impl Sent {
    /// `written` is the path or pattern in the config, and `file` is one file that it expands to.
    pub fn append(&mut self, written: &Path, file: &Path, bytes: &[u8]) {
        self.0.entry(written.into()).or_default().entry(file.into()).or_default().extend(bytes);
    }
}

impl Files for Sent {
    fn expand(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(match self.0.get(path) {
            Some(files) => files.keys().cloned().collect(),
            None => Vec::from_iter((!xdpd_lists::is_glob(path)).then(|| path.into())),
        })
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>> {
        match self.0.values().find_map(|files| files.get(path)) {
            Some(bytes) => Ok(Box::new(&bytes[..])),
            None => Err(io::Error::other("the client did not send it")),
        }
    }
}
