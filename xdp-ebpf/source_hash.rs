//! Ties the committed object to its source. Shared by xdpd's build script and by xtask.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// What the object is built from, relative to this folder.
pub const SOURCES: [&str; 5] = ["Cargo.toml", "Cargo.lock", "src", "abi/Cargo.toml", "abi/src"];
pub const OBJECT: &str = "object/xdpd.bpf.o";
pub const STAMP: &str = "object/xdpd.bpf.sha256";

/// What the stamp file holds when the object was built from the present source.
pub fn stamp(folder: &Path) -> io::Result<String> {
    let mut files = Vec::new();
    for source in SOURCES {
        collect(folder, source.into(), &mut files)?;
    }
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        hash.update(file.as_os_str().as_encoded_bytes());
        hash.update(Sha256::digest(fs::read(folder.join(&file))?));
    }
    let object = Sha256::digest(fs::read(folder.join(OBJECT))?);
    Ok(format!("source {:x}\nobject {object:x}\n", hash.finalize()))
}

fn collect(folder: &Path, path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if folder.join(&path).is_dir() {
        for entry in fs::read_dir(folder.join(&path))? {
            collect(folder, path.join(entry?.file_name()), files)?;
        }
    } else if path.extension().is_some_and(|end| end == "rs" || end == "toml" || end == "lock") {
        files.push(path);
    }
    Ok(())
}
