//! Builds the programs and the kernel tests, for the host or for another architecture.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::packages;
use crate::shell::{Run, cargo, command, target_dir};
use crate::toolchain::Toolchain;

/// Those that the kernel tests run.
pub const TESTED: [&str; 3] = ["xdpd", "xdpctl", "xsk-consumer"];

pub fn bin_dir(arch: Arch) -> PathBuf {
    match arch == Arch::HOST {
        true => target_dir().join("release"),
        false => target_dir().join(arch.rust_target()).join("release"),
    }
}

pub fn build(arch: Arch, names: &[&str]) -> Result<()> {
    cargo_for(arch, "build")?.args(names.iter().map(|name| format!("--bin={name}"))).run()
}

/// Returns the test program.
pub fn build_kernel_tests(arch: Arch) -> Result<PathBuf> {
    let messages = cargo_for(arch, "test")?
        .args(["--test", "kernel", "--no-run", "--message-format=json-render-diagnostics"])
        .read()?;
    let tests = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        (message["target"]["name"] == "kernel")
            .then(|| message["executable"].as_str().map(PathBuf::from))?
    });
    tests.context("cargo built no kernel tests")
}

fn cargo_for(arch: Arch, subcommand: &str) -> Result<Command> {
    let mut cargo = cargo(&[subcommand, "--release", "--locked", "--workspace"]);
    if arch == Arch::HOST {
        return Ok(cargo);
    }
    let (target, triple) = (arch.rust_target(), arch.gnu_triple());
    let gcc = format!("gcc-{}", triple.replace('_', "-"));
    packages::install(&[&gcc, &format!("libc6-dev-{arch}-cross")])?;
    let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
    cargo.args(["--target", &target]).env(linker, format!("{triple}-gcc"));
    if !has_std(&target)? && !command("rustup").args(["target", "add", &target]).succeeds() {
        // A ready-made std must match the compiler exactly, and conda-forge has only some versions.
        println!("rustup cannot supply std for {target}, so it is built from source.");
        Toolchain::find()?.build_from_source(&mut cargo, "std")?;
    }
    Ok(cargo)
}

fn has_std(target: &str) -> Result<bool> {
    let dir = command("rustc").args(["--print", "target-libdir", "--target", target]).read()?;
    Ok(PathBuf::from(dir).exists())
}
