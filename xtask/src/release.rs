//! Builds an earlier release from git history, for the tests and benchmarks that compare with it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::arch::Arch;
use crate::programs::{self, Profile};
use crate::shell::{Run, command, root, target_dir};

pub const PROGRAMS: [&str; 2] = ["xdpd", "xdpctl"];

pub struct Release {
    pub commit: &'static str,
    /// The folder, next to the built programs, that gets the release's programs and its `source`.
    folder: &'static str,
}

/// The release from which this build supports a live upgrade. Earlier releases are tested only
/// through samples of their databases.
pub const LAST: Release = Release { commit: "c71dbc1", folder: "last-release" };
/// Some benchmark targets are relative to this release's cost.
pub const FIRST: Release = Release { commit: "2a5d141", folder: "first-release" };

impl Release {
    /// Whether git has the commit. A source tarball or a shallow clone does not.
    pub fn is_in_history(&self) -> bool {
        command("git").args(["cat-file", "-e", &format!("{}^{{commit}}", self.commit)]).succeeds()
    }

    /// Builds the release unless it is already built, and returns its folder.
    pub fn build(&self, profile: Profile) -> Result<PathBuf> {
        let home = programs::bin_dir(Arch::HOST, profile).join(self.folder);
        // The stamp is written last, so an interrupted build is repeated.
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
    // `--touch` gives the files fresh times, so that Cargo never reuses another release's output
    // for them.
    command("tar")
        .args(["--extract", "--touch", "--file"])
        .arg(&archive)
        .current_dir(&source)
        .run()?;
    // Compiled dependencies are shared with this build. The wrapper does nothing, but Cargo hashes
    // its path into the file names of workspace crates, which keeps each release's crates apart.
    let wrapper = home.join("env");
    std::os::unix::fs::symlink("/usr/bin/env", &wrapper)?;
    // Build at low priority, since tests may be running.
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
