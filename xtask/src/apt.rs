//! Finds and downloads Debian packages of any architecture, without installing them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::arch::Arch;
use crate::packages;
use crate::shell::{Run, cache_dir, command};

/// A fresh index of the machine's package sources.
pub struct Apt {
    options: Vec<String>,
}

impl Apt {
    /// Updates the index. A foreign architecture gets a private, empty apt state, so that the
    /// machine's dpkg is not changed.
    pub fn update(arch: Arch) -> Result<Self> {
        if arch == Arch::HOST {
            packages::update_index()?;
            return Ok(Self { options: Vec::new() });
        }
        let state = cache_dir()?.join(format!("apt-{arch}"));
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::write(state.join("status"), "")?;
        let state = state.display();
        let apt = Self {
            options: vec![
                format!("APT::Architecture={arch}"),
                format!("APT::Architectures={arch}"),
                format!("Dir::State={state}"),
                format!("Dir::State::status={state}/status"),
                format!("Dir::Cache={state}"),
            ],
        };
        // Ignore the exit status, as on the host: one unreachable source need not stop the task.
        apt.command("apt-get").args(["update", "-qq"]).status()?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut apt = command(program);
        apt.args(self.options.iter().flat_map(|option| ["-o", option]));
        apt
    }

    /// The names that match a regular expression.
    pub fn search(&self, pattern: &str) -> Result<Vec<String>> {
        let found = self.command("apt-cache").args(["search", "--names-only", pattern]).read()?;
        Ok(found.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect())
    }

    /// The packages that installing `names` would add, including their dependencies.
    pub fn with_dependencies(&self, names: &[&str]) -> Result<Vec<String>> {
        let mut install = self.command("apt-get");
        let plan = install
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(names)
            .read()?;
        let added = plan.lines().filter_map(|step| step.strip_prefix("Inst ")?.split(' ').next());
        Ok(added.map(String::from).collect())
    }

    /// Downloads packages into `dir`, which must be empty, and returns the files.
    pub fn download(&self, names: &[String], dir: &Path) -> Result<Vec<PathBuf>> {
        self.command("apt-get").args(["download", "-qq"]).args(names).current_dir(dir).run()?;
        fs::read_dir(dir)?.map(|file| Ok(file?.path())).collect()
    }
}
