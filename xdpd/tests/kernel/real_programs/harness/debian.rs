//! Runs the programs that `cargo xtask test` has unpacked from Debian's packages.

use std::process::Command;

use xdpd_lab::binary;

/// A command for the program at `path` in a package. It finds the libraries that were unpacked
/// with the package.
pub fn program(package: &str, path: &str) -> Command {
    let file = binary(&format!("debian/{package}/{path}"));
    let root = file.ancestors().nth(path.split('/').count()).unwrap();
    let libraries = ["usr/lib", "lib"]
        .map(|folder| root.join(folder).join(format!("{}-linux-gnu", std::env::consts::ARCH)));
    let mut command = Command::new(&file);
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command
}
