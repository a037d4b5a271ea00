//! Where a guest's tools and libraries come from: the host, or Debian's packages for its architecture.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::apt::Apt;
use crate::arch::Arch;
use crate::shell::{Run, cache_dir, command};
use crate::{elf, packages, unpack};

/// The packages with the guests' tools, and with the libraries that Rust programs and ipvsadm
/// need.
const PACKAGES: [&str; 9] = [
    "busybox-static",
    "ethtool",
    "iproute2",
    "libgcc-s1",
    "libnl-genl-3-200",
    "libpopt0",
    "nftables",
    "openssl",
    "util-linux",
];

pub struct Userland {
    arch: Arch,
    root: PathBuf,
}

impl Userland {
    pub fn fetch(arch: Arch) -> Result<Self> {
        if arch == Arch::HOST {
            packages::install(&PACKAGES)?;
            return Ok(Self { arch, root: "/".into() });
        }
        // The folder's name includes the package list, so that changing the list invalidates the
        // cache.
        let root = cache_dir()?.join(format!("debian-{arch}")).join(PACKAGES.join("+"));
        if !root.exists() {
            let apt = Apt::update(arch)?;
            fs::rename(
                unpack::into_draft(&root, &apt, &apt.with_dependencies(&PACKAGES)?)?,
                &root,
            )?;
        }
        Ok(Self { arch, root })
    }

    /// The host's path of the file that the guest sees at `path`.
    pub fn file(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn tool(&self, name: &str) -> Result<PathBuf> {
        let path = self.find(name, ["/usr/bin", "/usr/sbin", "/bin", "/sbin"])?;
        Ok(self.file(&path))
    }

    /// Unpacks the package `name` into the cache, and returns its program of the same name.
    pub fn service_tool(&self, name: &str) -> Result<PathBuf> {
        let root = cache_dir()?.join(format!("debian-{}", self.arch)).join(name);
        if !root.exists() {
            let apt = Apt::update(self.arch)?;
            fs::rename(unpack::into_draft(&root, &apt, &[name.to_owned()])?, &root)?;
        }
        Self { arch: self.arch, root }.tool(name)
    }

    /// The loader and all the libraries that a program needs, by their paths in the guest.
    pub fn libraries(&self, program: &Path) -> Result<Vec<PathBuf>> {
        if self.arch == Arch::HOST {
            let listing = command("ldd").arg(program).read()?;
            let paths = listing.split_whitespace().filter(|word| word.starts_with('/'));
            return Ok(paths.map(PathBuf::from).collect());
        }
        // ldd runs the program's loader, which the host cannot do for another architecture.
        let folders =
            ["/lib", "/usr/lib"].map(|folder| Path::new(folder).join(self.arch.gnu_triple()));
        let (mut paths, mut wanted) =
            (vec![elf::loader(program)?.into()], elf::libraries(program)?);
        while let Some(name) = wanted.pop() {
            let path = self.find(&name, &folders)?;
            if !paths.contains(&path) {
                wanted.extend(elf::libraries(&self.file(&path))?);
                paths.push(path);
            }
        }
        Ok(paths)
    }

    fn find(&self, name: &str, folders: impl IntoIterator<Item: AsRef<Path>>) -> Result<PathBuf> {
        let mut paths = folders.into_iter().map(|folder| folder.as_ref().join(name));
        let found = paths.find(|path| self.file(path).exists());
        found.with_context(|| format!("{} has no {name}", self.root.display()))
    }
}
