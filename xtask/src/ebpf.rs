//! Builds the eBPF object, byte for byte the same on every machine.

#[path = "../../xdp-ebpf/source_hash.rs"]
mod source_hash;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::packages;
use crate::shell::{Run, command, root, target_dir};
use crate::toolchain::Toolchain;
use source_hash::{OBJECT, STAMP, stamp};

// The version of bpf-linker. It is pinned, since another version produces a different object.
const LINKER: &str = "0.13.0";
const LLVM_PACKAGE: &str = "llvm-22-dev";
const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";
const TARGET: &str = "bpfel-unknown-none";
const PROGRAMS: &str = "xdpd-ebpf";
pub const BASELINES: &str = "baselines.bpf.o";

/// Rebuilds the committed object.
pub fn refresh() -> Result<()> {
    let folder = root().join("xdp-ebpf");
    let object = build(&folder, PROGRAMS)?;
    fs::create_dir_all(folder.join("object"))?;
    fs::write(folder.join(OBJECT), object)?;
    fs::write(folder.join(STAMP), stamp(&folder)?)?;
    Ok(())
}

pub fn check_committed() -> Result<()> {
    let folder = root().join("xdp-ebpf");
    ensure!(
        build(&folder, PROGRAMS)? == fs::read(folder.join(OBJECT))?,
        "xdp-ebpf/{OBJECT} is not what its source compiles to; run `cargo xtask build-ebpf`"
    );
    println!("The committed eBPF object matches its source.");
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo(&root().join("xdp-ebpf"), "clippy")?.args(["--", "-D", "warnings"]).run()
}

/// Builds the baseline programs, which the tests and benchmarks load alongside xdpd's. That object
/// is not committed.
pub fn build_baselines(into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    Ok(fs::write(into.join(BASELINES), build(&root().join("xdp-ebpf"), "baselines")?)?)
}

fn build(folder: &Path, name: &str) -> Result<Vec<u8>> {
    cargo(folder, "build")?.args(["--bin", name]).run()?;
    let output = target_dir().join("ebpf").join(TARGET).join("release");
    let stripped = output.join("stripped.o");
    // This removes DWARF only. BTF and its line info stay.
    command(Path::new(LLVM_BIN).join("llvm-strip"))
        .args(["-g", "-o"])
        .args([&stripped, &output.join(name)])
        .run()?;
    let object = fs::read(stripped)?;
    let can_panic = object.windows(9).any(|bytes| bytes == b"panic_fmt");
    ensure!(!can_panic, "{name} has a path that panics, such as an index, and so would not load");
    Ok(object)
}

fn cargo(folder: &Path, subcommand: &str) -> Result<Command> {
    packages::install(&["build-essential", LLVM_PACKAGE])?;
    let linker = packages::cargo_tool("bpf-linker", LINKER, |install| {
        install.args(["--no-default-features", "--features", "llvm-22"]);
        install.env("PATH", format!("{LLVM_BIN}:{}", env::var("PATH")?));
        Ok(())
    })?;
    let toolchain = Toolchain::find()?;
    let library = toolchain.library_source()?;

    let mut flags = [
        "-Cdebuginfo=2",
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
        // Without this, even clearing a few words becomes a call to a byte-by-byte loop.
        "-Clink-arg=--disable-expand-memcpy-in-order",
        "-Clink-arg=--cpu-features=+allows-misaligned-mem-access",
        // Fix the architecture. It affects only `pt_regs` layouts, which no program here reads.
        "--cfg=bpf_target_arch=\"x86_64\"",
    ]
    .map(String::from)
    .to_vec();
    let mut remap = |from: &Path, to: &str| {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    };
    let cargo_home = env::var_os("CARGO_HOME").context("run this through `cargo xtask`")?;
    for registry in fs::read_dir(Path::new(&cargo_home).join("registry/src"))? {
        remap(&registry?.path(), "crates");
    }
    remap(&library, "library");
    // The linker runs in this folder, so it can still find the source lines for the BTF after this
    // remapping.
    remap(folder, ".");
    remap(&target_dir(), "target");

    let mut cargo = toolchain.command("cargo");
    cargo
        .current_dir(folder)
        .args([subcommand, "--locked", "--release", "--target", TARGET])
        .env("CARGO_TARGET_DIR", target_dir().join("ebpf"))
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0");
    toolchain.build_from_source(&mut cargo, "core")?;
    Ok(cargo)
}
