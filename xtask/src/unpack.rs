//! Debian packages that would start a service if they were installed. The tests run them in place.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::{Run, command};

/// Unpacks a package into `dir/NAME`, unless it is there.
pub fn debian_package(name: &str, dir: &Path) -> Result<()> {
    let root = dir.join(name);
    if root.exists() {
        return Ok(());
    }
    let draft = root.with_added_extension("part");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    packages::update_index()?;
    command("apt-get").args(["download", name]).current_dir(&draft).run()?;
    let package = fs::read_dir(&draft)?.next().context("nothing was downloaded")??.path();
    command("dpkg-deb").arg("--extract").args([&package, &draft]).run()?;
    fs::remove_file(package)?;
    Ok(fs::rename(draft, root)?)
}
