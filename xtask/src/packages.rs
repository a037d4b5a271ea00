//! Installs the Debian packages and Cargo tools that a task needs, when they are missing.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, as_root, cache_dir, cargo, command};

/// The packages that the tests, the demo and the benchmarks all need, to build and to set up their
/// namespaces.
pub const LAB: &[&str] = &["build-essential", "iproute2", "ethtool"];

pub fn install(packages: &[&str]) -> Result<()> {
    let missing: Vec<&str> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let advice =
        || format!("install these Debian packages, or their equals: {}", missing.join(" "));
    update_index().with_context(advice)?;
    as_root("apt-get")?
        .args(["install", "--yes", "--quiet", "--no-install-recommends"])
        .args(&missing)
        .run()
        .with_context(advice)
}

/// Runs `apt-get update` and ignores its exit status. An unreachable third-party source may not
/// matter, and the next step reports anything that is missing.
pub fn update_index() -> Result<()> {
    as_root("apt-get")?.args(["update", "-qq"]).status()?;
    Ok(())
}

fn is_installed(package: &str) -> bool {
    let status = command("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]).output();
    status.is_ok_and(|output| output.stdout == b"installed")
}

/// Installs one version of a Cargo tool into the cache if it is missing, and returns its path.
/// `prepare` can adjust the `cargo install` command.
pub fn cargo_tool(
    name: &str,
    version: &str,
    prepare: impl FnOnce(&mut Command) -> Result<()>,
) -> Result<PathBuf> {
    let home = cache_dir()?.join(format!("{name}-{version}"));
    let program = home.join("bin").join(name);
    if !program.exists() {
        let mut install = cargo(&["install", name, "--version", version, "--locked", "--root"]);
        install.arg(&home).env_remove("CARGO_TARGET_DIR");
        prepare(&mut install)?;
        install.run()?;
    }
    Ok(program)
}
