//! Reads which loader, libraries and glibc version an ELF program needs, for any architecture.

use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{Run, command};

fn readelf(part: &str, file: &Path) -> Result<String> {
    command("readelf").args(["--wide", part]).arg(file).env("LC_ALL", "C").read()
}

/// The text between `label` and the closing bracket, from each line that has both.
fn labelled<'a>(listing: &'a str, label: &'a str) -> impl Iterator<Item = &'a str> {
    listing.lines().filter_map(move |line| line.split_once(label)?.1.strip_suffix(']'))
}

/// The names of the libraries that `file` links to directly.
pub fn libraries(file: &Path) -> Result<Vec<String>> {
    Ok(labelled(&readelf("--dynamic", file)?, "Shared library: [").map(String::from).collect())
}

/// The path of a program's dynamic loader.
pub fn loader(program: &Path) -> Result<String> {
    let listing = readelf("--program-headers", program)?;
    let path = labelled(&listing, "program interpreter: ").next().map(String::from);
    path.with_context(|| format!("{} names no loader", program.display()))
}

/// The oldest glibc that has every symbol version which these programs ask for, such as `2.34`.
pub fn glibc_needed(programs: &[impl AsRef<Path>]) -> Result<String> {
    let listings = programs.iter().map(|program| readelf("--version-info", program.as_ref()));
    let listing = listings.collect::<Result<Vec<_>>>()?.join("\n");
    newest_glibc(&listing).map(String::from).context("the programs ask for no version of glibc")
}

fn newest_glibc(listing: &str) -> Option<&str> {
    let versions = listing.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
    let numbered = versions.filter_map(|version| {
        let numbers: Option<Vec<u32>> = version.split('.').map(|part| part.parse().ok()).collect();
        Some((numbers?, version))
    });
    numbered.max().map(|(_, version)| version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_of_glibc_are_compared_as_numbers() {
        let listing = "0x0010:   Name: GCC_4.2.0  Flags: none  Version: 9
            0x0020:   Name: GLIBC_2.9  Flags: none  Version: 4
            0x0030:   Name: GLIBC_2.34  Flags: none  Version: 3
            0x0040:   Name: GLIBC_PRIVATE  Flags: none  Version: 5
            0x0050:   Name: GLIBC_2.3.4  Flags: none  Version: 2";
        assert_eq!(newest_glibc(listing), Some("2.34"));
        assert_eq!(newest_glibc("No version information found in this file."), None);
    }
}
