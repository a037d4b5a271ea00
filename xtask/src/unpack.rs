//! Unpacks Debian packages instead of installing them: services, kernels, and packages of other
//! architectures.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::apt::Apt;
use crate::arch::Arch;
use crate::programs::{self, Profile};
use crate::shell::{Run, command};

/// Unpacks each missing package into `debian/NAME` next to the built programs. Installing a service
/// would start it, and it might register itself with its vendor.
pub fn services(profile: Profile, names: &[&str]) -> Result<()> {
    unpack_missing(profile, names, |_, name| Ok(vec![name.to_owned()]))
}

/// Like [`services`], but also unpacks the dependencies that the machine lacks into the same
/// folder.
pub fn with_libraries(profile: Profile, name: &str) -> Result<()> {
    unpack_missing(profile, &[name], |apt, name| {
        let others = apt.with_dependencies(&[name])?.into_iter().filter(|package| package != name);
        Ok(others.chain([name.to_owned()]).collect())
    })
}

fn unpack_missing(
    profile: Profile,
    names: &[&str],
    packages: impl Fn(&Apt, &str) -> Result<Vec<String>>,
) -> Result<()> {
    let dir = programs::bin_dir(Arch::HOST, profile).join("debian");
    let missing: Vec<_> = names.iter().filter(|name| !dir.join(name).exists()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let apt = Apt::update(Arch::HOST)?;
    missing.into_iter().try_for_each(|name| {
        let root = dir.join(name);
        Ok(fs::rename(into_draft(&root, &apt, &packages(&apt, name)?)?, root)?)
    })
}

/// Unpacks packages into a draft folder, which the caller renames to `root` once it is complete.
pub fn into_draft(root: &Path, apt: &Apt, names: &[String]) -> Result<PathBuf> {
    let draft = root.with_added_extension("part");
    let _ = fs::remove_dir_all(&draft);
    fs::create_dir_all(&draft)?;
    for package in apt.download(names, &draft)? {
        command("dpkg-deb").arg("--extract").args([&package, &draft]).run()?;
        fs::remove_file(package)?;
    }
    Ok(draft)
}
