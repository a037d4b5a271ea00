//! Debian packages that would start a service if they were installed. The tests run them in place.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::{Run, command};

/// Unpacks a package into `dir/NAME`, unless it is there.
pub fn debian_package(name: &str, dir: &Path) -> Result<()> {
    let root = dir.join(name);
    if root.exists() {
        return Ok(());
    }
    packages::update_index()?;
    Ok(fs::rename(beside(&root, name)?, root)?)
}

/// Unpacks a package into a draft folder, which the caller renames to `root` once it is complete.
pub fn beside(root: &Path, name: &str) -> Result<PathBuf> {
    let draft = root.with_added_extension("part");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    command("apt-get").args(["download", name]).current_dir(&draft).run()?;
    let package = fs::read_dir(&draft)?.next().context("nothing was downloaded")??.path();
    command("dpkg-deb").arg("--extract").args([&package, &draft]).run()?;
    fs::remove_file(package)?;
    Ok(draft)
}
