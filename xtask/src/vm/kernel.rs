//! Debian's cloud kernels, unpacked into the cache and never installed.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::apt::Apt;
use crate::arch::Arch;
use crate::shell::{Run, cache_dir, command};
use crate::{packages, unpack};

pub struct Kernel {
    pub arch: Arch,
    pub release: String,
    /// Holds `boot/` and `lib/modules/`.
    pub root: PathBuf,
}

impl Kernel {
    pub fn fetch(arch: Arch, series: &str) -> Result<Self> {
        packages::install(&["kmod", "xz-utils"])?;
        let suffix = if arch == Arch::HOST { String::new() } else { format!("-{arch}") };
        let root = cache_dir()?.join(format!("linux-{series}{suffix}"));
        if !root.exists() {
            let apt = Apt::update(arch)?;
            let draft = unpack::into_draft(&root, &apt, &[newest(&apt, arch, series)?])?;
            if !draft.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", draft.join("lib"))?;
            }
            let kernel = Self::at(arch, draft)?;
            command("depmod").arg("-b").arg(&kernel.root).arg(&kernel.release).run()?;
            fs::rename(kernel.root, &root)?;
        }
        Self::at(arch, root)
    }

    fn at(arch: Arch, root: PathBuf) -> Result<Self> {
        let modules = fs::read_dir(root.join("lib/modules"))?.next().context("no modules")??;
        Ok(Self { arch, release: modules.file_name().to_string_lossy().into(), root })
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

fn newest(apt: &Apt, arch: Arch, series: &str) -> Result<String> {
    let pattern = format!("^linux-image-{}\\.[0-9].*-cloud-{arch}$", series.replace('.', "\\."));
    let numbers = |name: &String| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let name = apt.search(&pattern)?.into_iter().max_by_key(numbers);
    name.with_context(|| {
        format!("apt has no Linux {series} cloud kernel for {arch}; Debian 12 carries it")
    })
}
