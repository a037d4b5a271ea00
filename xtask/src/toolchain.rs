//! The pinned Rust compiler, and the source of its standard library.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, cache_dir, command};

/// Pinned, since another compiler version produces a different eBPF object.
const RUST: &str = "1.95.0";

/// The pinned compiler: the active one if its version is right, or else one from rustup.
pub struct Toolchain {
    is_active: bool,
}

impl Toolchain {
    pub fn find() -> Result<Self> {
        let version = command("rustc").arg("--version").read()?;
        let toolchain = Self { is_active: version.starts_with(&format!("rustc {RUST} ")) };
        if !toolchain.command("cargo").args(["clippy", "--version"]).succeeds() {
            command("rustup")
                .args(["toolchain", "install", RUST, "--profile=minimal", "--component=clippy"])
                .run()
                .with_context(|| format!("the eBPF object is built with Rust {RUST} exactly"))?;
        }
        Ok(toolchain)
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = command(program);
        self.select(&mut command);
        command
    }

    fn select(&self, command: &mut Command) {
        if !self.is_active {
            command.env("RUSTUP_TOOLCHAIN", RUST);
        }
    }

    /// Makes a Cargo command build `core` or `std` from source, for a target that has no prebuilt
    /// one.
    pub fn build_from_source(&self, cargo: &mut Command, library: &str) -> Result<()> {
        self.select(cargo);
        cargo.arg(format!("-Zbuild-std={library}")).env("RUSTC_BOOTSTRAP", "1");
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", self.library_source()?);
        Ok(())
    }

    /// Returns the standard library's source. It comes from rustup, or from conda-forge if rustup
    /// cannot download.
    pub fn library_source(&self) -> Result<PathBuf> {
        const LIBRARY: &str = "lib/rustlib/src/rust/library";
        let sysroot = self.command("rustc").args(["--print", "sysroot"]).read()?;
        let from_rustup = Path::new(&sysroot).join(LIBRARY);
        let conda = cache_dir()?.join(format!("rust-src-{RUST}"));
        if from_rustup.exists()
            || !conda.join(LIBRARY).exists()
                && self.command("rustup").args(["component", "add", "rust-src"]).succeeds()
        {
            return Ok(from_rustup);
        }
        if !conda.join(LIBRARY).exists() {
            command("micromamba")
                .args(["create", "--yes", "--no-deps", "--channel", "conda-forge", "--prefix"])
                .arg(&conda)
                .arg(format!("rust-src={RUST}"))
                .run()
                .context("`rustup component add rust-src` failed, and so did conda-forge")?;
        }
        Ok(conda.join(LIBRARY))
    }
}
