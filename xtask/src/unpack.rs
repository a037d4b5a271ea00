//! Debian packages that are used in place: services, kernels, and those of another architecture.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::apt::Apt;
use crate::arch::Arch;
use crate::shell::{Run, command};

/// Unpacks a package into `dir/NAME`, unless it is there.
pub fn debian_package(name: &str, dir: &Path) -> Result<()> {
    let root = dir.join(name);
    if root.exists() {
        return Ok(());
    }
    Ok(fs::rename(beside(&root, &Apt::update(Arch::HOST)?, &[name.into()])?, root)?)
}

/// Unpacks packages into a draft folder, which the caller renames to `root` once it is complete.
pub fn beside(root: &Path, apt: &Apt, names: &[String]) -> Result<PathBuf> {
    let draft = root.with_added_extension("part");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    for package in apt.download(names, &draft)? {
        command("dpkg-deb").arg("--extract").args([&package, &draft]).run()?;
        fs::remove_file(package)?;
    }
    Ok(draft)
}
