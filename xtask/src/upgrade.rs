//! Builds a pretend next release, whose policy tables are laid out differently, to upgrade to.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::ebpf;
use crate::shell::{Run, cargo, command, root, target_dir};

pub const NEXT_RELEASE: &str = "xdpd-next";

/// Tables of either release are nonsense to the programs of the other.
const EDITS: [(&str, &str, &str); 5] = [
    ("lib.rs", "TABLES_LAYOUT: u32 = ", "TABLES_LAYOUT: u32 = 1000 + "),
    ("trie.rs", "LONE: u32 = 1", "LONE: u32 = 2"),
    ("trie.rs", "BRANCH: u32 = 2", "BRANCH: u32 = 1"),
    ("tables.rs", "PASS: u16 = 0", "PASS: u16 = 1"),
    ("tables.rs", "DROP: u16 = 1", "DROP: u16 = 0"),
];

pub fn build_next_release(bin_dir: &Path) -> Result<()> {
    // Any change to the sources has rebuilt xdpd by now.
    let built_at = |name| fs::metadata(bin_dir.join(name)).and_then(|file| file.modified()).ok();
    if built_at(NEXT_RELEASE) > built_at("xdpd") {
        return Ok(());
    }
    let tree = target_dir().join("next-release");
    let _ = fs::remove_dir_all(&tree);
    fs::create_dir_all(&tree)?;
    let parts =
        ["Cargo.toml", "Cargo.lock", "deploy", "proto", "xdp-ebpf", "xdpctl", "xdpd", "xtask"];
    command("cp").arg("--archive").args(parts.map(|part| root().join(part))).arg(&tree).run()?;
    for (file, from, to) in EDITS {
        edit(&tree.join("xdp-ebpf/abi/src").join(file), from, to)?;
    }
    // Other versions and another name keep these builds apart from the real ones in one target folder.
    edit(&tree.join("Cargo.toml"), "\nversion = \"", "\nversion = \"99")?;
    edit(&tree.join("xdp-ebpf/abi/Cargo.toml"), "\nversion = \"", "\nversion = \"99")?;
    edit(&tree.join("xdp-ebpf/Cargo.toml"), "\nversion = \"", "\nversion = \"99")?;
    let binary = format!("[[bin]]\nname = \"{NEXT_RELEASE}\"\npath = \"src/main.rs\"\n\n[lints]");
    edit(&tree.join("xdpd/Cargo.toml"), "[lints]", &binary)?;
    cargo(&["update", "--workspace", "--offline"]).current_dir(tree.join("xdp-ebpf")).run()?;

    ebpf::refresh(&tree)?;
    cargo(&["build", "--release", "--workspace", "--bin", NEXT_RELEASE, "--target-dir"])
        .arg(target_dir())
        // Its speed does not matter, and this shortens the build.
        .args(
            ["xdpd", "xdpd-proto"]
                .map(|it| format!("--config=profile.release.package.{it}.opt-level=0")),
        )
        .current_dir(&tree)
        .run()?;
    ensure!(bin_dir.join(NEXT_RELEASE).exists(), "{NEXT_RELEASE} was not built");
    Ok(())
}

fn edit(file: &Path, from: &str, to: &str) -> Result<()> {
    let text = fs::read_to_string(file)?;
    ensure!(text.contains(from), "{} no longer has {from:?}", file.display());
    Ok(fs::write(file, text.replacen(from, to, 1))?)
}
