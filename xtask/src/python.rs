//! The Python example's environment and lints. Debian 12's protoc for Python is too old for the API.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::arch::Arch;
use crate::packages;
use crate::programs::{self, Profile};
use crate::shell::{Run, command, root, target_dir};

const EXAMPLE: &str = "deploy/examples/python";

/// Installs one of the example's requirements files into a venv next to the built binaries, where
/// the kernel tests look for it. Returns the venv's `bin` folder.
fn install(requirements: &str) -> Result<PathBuf> {
    let home = programs::bin_dir(Arch::HOST, Profile::Quick).join("python-env");
    let (bin, wanted) = (home.join("bin"), root().join(EXAMPLE).join(requirements));
    let installed = home.join(requirements);
    if fs::read(&installed).ok() != Some(fs::read(&wanted)?) {
        packages::install(&["python3-venv"])?;
        command("/usr/bin/python3").args(["-m", "venv"]).arg(&home).run()?;
        command(bin.join("pip"))
            .args(["install", "--quiet", "--requirement"])
            .arg(&wanted)
            .run()?;
        fs::copy(wanted, installed)?;
    }
    Ok(bin)
}

pub fn prepare() -> Result<PathBuf> {
    install("requirements.txt")
}

pub fn lint() -> Result<()> {
    prepare()?;
    let bin = install("requirements-lint.txt")?;
    for task in [&["check"][..], &["format", "--check"]] {
        command(bin.join("ruff")).args(task).args(["--no-cache", EXAMPLE]).run()?;
    }
    let stubs = target_dir().join("python-stubs");
    generate_stubs(&bin, &stubs)?;
    // mypy takes types from the generated stubs, but reports no errors in them.
    command(bin.join("mypy"))
        .args(["--strict", "--follow-imports=silent", "--cache-dir"])
        .args([stubs.join("cache"), EXAMPLE.into()])
        .env("MYPYPATH", stubs)
        .run()
}

fn generate_stubs(bin: &Path, into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    let mut protoc = command(bin.join("python"));
    protoc.args(["-m", "grpc_tools.protoc", "-Iproto"]);
    for plugin in ["mypy", "mypy_grpc"] {
        let program = bin.join(format!("protoc-gen-{plugin}"));
        protoc.arg(format!("--plugin={}", program.display()));
        protoc.arg(format!("--{plugin}_out=quiet:{}", into.display()));
    }
    for file in fs::read_dir(root().join("proto/xdpd/v1"))? {
        protoc.arg(Path::new("proto/xdpd/v1").join(file?.file_name()));
    }
    protoc.run()
}
