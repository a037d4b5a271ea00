//! Builds a release from git history, for the tests and benchmarks that hold this build to it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::arch::Arch;
use crate::programs::{self, Profile};
use crate::shell::{Run, command, root, target_dir};

pub const PROGRAMS: [&str; 2] = ["xdpd", "xdpctl"];

pub struct Release {
    pub commit: &'static str,
    /// Beside the built programs. It gets the release's programs and its `source`.
    folder: &'static str,
}

/// This build can take over from it while it runs. The databases of earlier ones are tested from samples.
pub const LAST: Release = Release { commit: "c71dbc1", folder: "last-release" };
/// Some of the benchmarks' targets are a share of its cost.
pub const FIRST: Release = Release { commit: "2a5d141", folder: "first-release" };

impl Release {
    /// A tarball or a shallow clone lacks it.
    pub fn is_in_history(&self) -> bool {
        command("git").args(["cat-file", "-e", &format!("{}^{{commit}}", self.commit)]).succeeds()
    }

    /// Returns its folder.
    pub fn build(&self, profile: Profile) -> Result<PathBuf> {
        let home = programs::bin_dir(Arch::HOST, profile).join(self.folder);
        // The file is written last, so a build that was cut short is made again.
        let stamp = home.join("commit");
        if !fs::read_to_string(&stamp).is_ok_and(|built| built == self.commit) {
            compile(self.commit, profile, &home)?;
            fs::write(stamp, self.commit)?;
        }
        Ok(home)
    }
}

fn compile(commit: &str, profile: Profile, home: &Path) -> Result<()> {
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
    // The dependencies are shared with this build. A wrapper does nothing here, but its path gives the
    // release's own crates other file names than the same crates have here or in another release.
    let wrapper = home.join("env");
    std::os::unix::fs::symlink("/usr/bin/env", &wrapper)?;
    // Tests may be running, and they come first.
    command("nice")
        .args(["-n19", "cargo", "build", "--quiet"])
        .args(profile.flags())
        .arg("--config")
        .arg(root().join(".cargo/config.toml"))
        .arg("--target-dir")
        .arg(&output)
        .args(PROGRAMS.map(|name| format!("--bin={name}")))
        .env("CARGO_BUILD_BUILD_DIR", target_dir())
        .env("RUSTC_WORKSPACE_WRAPPER", wrapper)
        .current_dir(&source)
        .run()?;
    for name in PROGRAMS {
        fs::rename(output.join(profile.name()).join(name), home.join(name))?;
    }
    fs::remove_file(archive)?;
    Ok(fs::remove_dir_all(output)?)
}
