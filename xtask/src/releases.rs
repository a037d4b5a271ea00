//! Builds the releases from git history, for the tests that hold this build to them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::arch::Arch;
use crate::programs::{self, Profile};
use crate::shell::{Run, command, root, target_dir};

/// The releases that this build can take over from while they run, by their commits. The databases
/// of all earlier ones are tested from samples.
const RELEASES: [&str; 1] = ["c71dbc1"];
pub const PROGRAMS: [&str; 2] = ["xdpd", "xdpctl"];
/// Beside the built programs. It has a folder for each release, with its programs and its `source`.
const FOLDER: &str = "releases";

/// A release that this checkout lacks, as a tarball or a shallow clone does.
pub fn missing_from_history() -> Option<&'static str> {
    let is_known = |commit: &str| {
        command("git").args(["cat-file", "-e", &format!("{commit}^{{commit}}")]).succeeds()
    };
    RELEASES.into_iter().find(|commit| !is_known(commit))
}

/// Returns the folder of each.
pub fn build(profile: Profile) -> Result<Vec<PathBuf>> {
    let build = |commit| {
        let home = programs::bin_dir(Arch::HOST, profile).join(FOLDER).join(commit);
        if !PROGRAMS.iter().all(|name| home.join(name).exists()) {
            build_one(commit, profile, &home)?;
        }
        Ok(home)
    };
    RELEASES.into_iter().map(build).collect()
}

fn build_one(commit: &str, profile: Profile, home: &Path) -> Result<()> {
    println!("Building the release {commit}");
    let (source, archive, output) =
        (home.join("source"), home.join("source.tar"), home.join("target"));
    let _ = fs::remove_dir_all(home);
    fs::create_dir_all(&source)?;
    command("git").args(["archive", commit, "--output"]).arg(&archive).run()?;
    // With fresh times, so that Cargo never takes another release's files for these.
    command("tar")
        .args(["--extract", "--touch", "--file"])
        .arg(&archive)
        .current_dir(&source)
        .run()?;
    // Tests may be running, and they come first.
    command("nice")
        .args(["-n19", "cargo", "build", "--quiet"])
        .args(profile.flags())
        .arg("--config")
        .arg(root().join(".cargo/config.toml"))
        .arg("--target-dir")
        .arg(&output)
        .args(PROGRAMS.map(|name| format!("--bin={name}")))
        // The dependencies are shared with this build. A wrapper, even one that does nothing, gives
        // the release's own crates other file names than those of the same crates here.
        .env("CARGO_BUILD_BUILD_DIR", target_dir())
        .env("RUSTC_WORKSPACE_WRAPPER", "env")
        .current_dir(&source)
        .run()?;
    for name in PROGRAMS {
        fs::rename(output.join(profile.name()).join(name), home.join(name))?;
    }
    fs::remove_file(archive)?;
    Ok(fs::remove_dir_all(output)?)
}
