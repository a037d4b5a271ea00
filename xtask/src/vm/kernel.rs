//! Debian's cloud kernels, unpacked into the cache and never installed.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::{Run, cache_dir, command};
use crate::{packages, unpack};

/// The oldest kernel that xdpd supports, and the next long-term one.
pub const SERIES: [&str; 2] = ["6.1", "6.12"];

pub struct Kernel {
    pub release: String,
    /// Holds `boot/` and `lib/modules/`.
    pub root: PathBuf,
}

impl Kernel {
    pub fn fetch(series: &str) -> Result<Self> {
        packages::install(&["kmod", "xz-utils"])?;
        let root = cache_dir()?.join(format!("linux-{series}"));
        if !root.exists() {
            packages::update_index()?;
            let draft = unpack::beside(&root, &newest(series)?)?;
            if !draft.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", draft.join("lib"))?;
            }
            let kernel = Self::at(draft)?;
            command("depmod").arg("-b").arg(&kernel.root).arg(&kernel.release).run()?;
            fs::rename(kernel.root, &root)?;
        }
        Self::at(root)
    }

    fn at(root: PathBuf) -> Result<Self> {
        let modules = fs::read_dir(root.join("lib/modules"))?.next().context("no modules")??;
        Ok(Self { release: modules.file_name().to_string_lossy().into(), root })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files of some modules and of those that they need, in the order to load them.
    pub fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let steps = command("modprobe")
            .args(["--show-depends", "--all", "--config=/dev/null", "-S", &self.release, "-d"])
            .arg(&self.root)
            .args(modules)
            .read()?;
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn newest(series: &str) -> Result<String> {
    let pattern = format!("^linux-image-{}\\.[0-9].*-cloud-amd64$", series.replace('.', "\\."));
    let found = command("apt-cache").args(["search", "--names-only", &pattern]).read()?;
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let names = found.lines().filter_map(|line| line.split(' ').next());
    let name = names.max_by_key(numbers).map(String::from);
    name.with_context(|| format!("apt has no Linux {series} cloud kernel; Debian 12 carries it"))
}
