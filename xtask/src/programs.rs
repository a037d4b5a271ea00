//! Builds the programs and the kernel tests, for the host or for another architecture.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::packages;
use crate::shell::{Run, cargo, command, target_dir};
use crate::toolchain::Toolchain;

/// The test programs that need root and a real kernel. `packets` tests the dataplane alone, and
/// `kernel` the whole daemon.
pub const KERNEL_TESTS: [&str; 2] = ["packets", "kernel"];
/// The programs that the kernel tests run.
pub const TESTED: [&str; 3] = ["xdpd", "xdpctl", "xsk-consumer"];

/// How much the compiler optimises.
#[derive(Clone, Copy)]
pub enum Profile {
    /// For the tests; see `.cargo/config.toml`.
    Quick,
    /// For packages, the demo and the benchmarks.
    Release,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Release => "release",
        }
    }

    /// Cargo's flags for all of the workspace.
    pub fn flags(self) -> [&'static str; 4] {
        ["--profile", self.name(), "--locked", "--workspace"]
    }
}

pub fn bin_dir(arch: Arch, profile: Profile) -> PathBuf {
    match arch == Arch::HOST {
        true => target_dir().join(profile.name()),
        false => target_dir().join(arch.rust_target()).join(profile.name()),
    }
}

pub fn build(arch: Arch, profile: Profile, names: &[&str]) -> Result<()> {
    cargo_for(arch, profile, "build")?.args(names.iter().map(|name| format!("--bin={name}"))).run()
}

/// The paths of the programs in [`KERNEL_TESTS`], by name.
pub type TestPrograms = BTreeMap<&'static str, PathBuf>;

pub fn build_kernel_tests(arch: Arch) -> Result<TestPrograms> {
    let messages = cargo_for(arch, Profile::Quick, "test")?
        .args(KERNEL_TESTS.map(|name| format!("--test={name}")))
        .args(["--no-run", "--message-format=json-render-diagnostics"])
        .read()?;
    let find = |name: &'static str| {
        let path = messages.lines().find_map(|line| {
            let message: serde_json::Value = serde_json::from_str(line).ok()?;
            (message["target"]["name"] == name)
                .then(|| message["executable"].as_str().map(PathBuf::from))?
        });
        Ok((name, path.with_context(|| format!("cargo did not build the tests {name}"))?))
    };
    KERNEL_TESTS.into_iter().map(find).collect()
}

fn cargo_for(arch: Arch, profile: Profile, subcommand: &str) -> Result<Command> {
    let mut cargo = cargo(&[subcommand]);
    cargo.args(profile.flags());
    if arch == Arch::HOST {
        return Ok(cargo);
    }
    let (target, triple) = (arch.rust_target(), arch.gnu_triple());
    let gcc = format!("gcc-{}", triple.replace('_', "-"));
    packages::install(&[&gcc, &format!("libc6-dev-{arch}-cross")])?;
    let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
    cargo.args(["--target", &target]).env(linker, format!("{triple}-gcc"));
    if !has_std(&target)? && !command("rustup").args(["target", "add", &target]).succeeds() {
        // A prebuilt std must match the compiler exactly, and conda-forge has only some versions.
        println!("rustup cannot supply std for {target}, so it is built from source.");
        Toolchain::find()?.build_from_source(&mut cargo, "std")?;
    }
    Ok(cargo)
}

fn has_std(target: &str) -> Result<bool> {
    let dir = command("rustc").args(["--print", "target-libdir", "--target", target]).read()?;
    Ok(PathBuf::from(dir).exists())
}
