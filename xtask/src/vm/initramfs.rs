//! A root filesystem in memory: busybox, some other programs, and a script to run.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::kernel::Kernel;
use super::userland::Userland;
use crate::arch::Arch;
use crate::packages;
use crate::shell::{Run, command};

pub struct Initramfs {
    root: PathBuf,
    userland: Userland,
    boot_steps: String,
}

impl Initramfs {
    /// Starts an empty root filesystem in `dir`, and removes any earlier one.
    pub fn new(arch: Arch, dir: &Path) -> Result<Self> {
        packages::install(&["cpio"])?;
        let userland = Userland::fetch(arch)?;
        let root = dir.join("root");
        let _ = fs::remove_dir_all(&root);
        for folder in ["bin", "dev", "etc", "modules", "proc", "run", "sys", "tmp", "usr/local/bin"]
        {
            fs::create_dir_all(root.join(folder))?;
        }
        fs::copy(userland.tool("busybox")?, root.join("bin/busybox"))?;
        Ok(Self { root, userland, boot_steps: String::new() })
    }

    pub fn add_modules(&mut self, kernel: &Kernel, modules: &[&str]) -> Result<()> {
        for file in kernel.module_files(modules)? {
            let name = file.file_name().context("a module has no name")?.to_string_lossy();
            let copy = self.root.join("modules").join(&*name);
            fs::copy(&file, &copy)?;
            if name.ends_with(".xz") {
                command("xz").arg("--decompress").arg(copy).run()?;
            }
            self.boot_steps += &format!("insmod /modules/{}\n", name.trim_end_matches(".xz"));
        }
        Ok(())
    }

    pub fn add_file(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.root.join(to.strip_prefix("/").unwrap_or(to));
        fs::create_dir_all(to.parent().unwrap_or(&self.root))?;
        command("cp")
            .args(["--recursive", "--dereference", "--no-target-directory"])
            .args([from, &to])
            .run()
    }

    /// Puts a program on the guest's path, with the libraries that it needs.
    pub fn add_program(&self, program: &Path, name: &str) -> Result<()> {
        self.add_file(program, &Path::new("/usr/local/bin").join(name))?;
        let libraries = self.userland.libraries(program)?;
        libraries.iter().try_for_each(|path| self.add_file(&self.userland.file(path), path))
    }

    /// Like [`Self::add_program`], for a program from Debian.
    pub fn add_tool(&self, name: &str) -> Result<()> {
        self.add_program(&self.userland.tool(name)?, name)
    }

    /// Like [`Self::add_tool`], for a program whose package would start a service if installed.
    pub fn add_service_tool(&self, name: &str) -> Result<()> {
        self.add_program(&self.userland.service_tool(name)?, name)
    }

    /// Returns the archive of a system that runs `script` once it is up.
    pub fn pack(self, script: &str) -> Result<PathBuf> {
        let init = format!(
            "#!/bin/busybox sh\n/bin/busybox --install -s /bin\nexport PATH=/usr/local/bin:/bin\n\
             mount -t proc proc /proc\nmount -t sysfs sysfs /sys\nmount -t devtmpfs dev /dev\n\
             {}{script}\n",
            self.boot_steps
        );
        fs::write(self.root.join("init"), init)?;
        fs::set_permissions(self.root.join("init"), fs::Permissions::from_mode(0o755))?;
        let pack = "find . | cpio --quiet --create --format=newc --owner=0:0 > ../initramfs";
        command("sh").args(["-c", pack]).current_dir(&self.root).run()?;
        Ok(self.root.with_file_name("initramfs"))
    }
}
