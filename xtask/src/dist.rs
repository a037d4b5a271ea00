//! `cargo xtask dist`: a Debian package and a tarball, both from one tree of files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::{Run, cargo, command, root, target_dir};

const CARGO_DEB: &str = "3.8.0";
const PROGRAMS: [(&str, &str); 2] = [("xdpd", "--generate-docs"), ("xdpctl", "generate-docs")];

/// From the repository to below the prefix, which is /usr or /usr/local.
const FILES: [(&str, &str); 16] = [
    ("deploy/systemd/xdpd.service", "lib/systemd/system/xdpd.service"),
    ("deploy/systemd/xdpd-pins.service", "lib/systemd/system/xdpd-pins.service"),
    ("deploy/systemd/sysusers.conf", "lib/sysusers.d/xdpd.conf"),
    ("deploy/systemd/tmpfiles.conf", "lib/tmpfiles.d/xdpd.conf"),
    ("deploy/xdpd.toml", "share/xdpd/xdpd.toml"),
    ("deploy/drop-ins", "share/xdpd/drop-ins"),
    ("deploy/examples", "share/xdpd/examples"),
    ("deploy/fail2ban", "share/xdpd/fail2ban"),
    ("deploy/grafana", "share/xdpd/grafana"),
    ("deploy/prometheus", "share/xdpd/prometheus"),
    ("proto/xdpd", "share/xdpd/proto/xdpd"),
    ("README.md", "share/doc/xdpd/README.md"),
    ("docs", "share/doc/xdpd/docs"),
    ("LICENSE-MIT", "share/doc/xdpd/licenses/MIT"),
    ("LICENSE-APACHE", "share/doc/xdpd/licenses/Apache-2.0"),
    ("xdp-ebpf/LICENSE-GPL-2.0", "share/doc/xdpd/licenses/xdp-ebpf/GPL-2.0"),
];

pub fn run() -> Result<()> {
    packages::install(packages::LAB)?;
    cargo(&["build", "--release", "--locked", "--workspace"]).run()?;
    let (tree, dir) = (Tree::lay_out()?, target_dir().join("dist"));
    println!("{}", tree.deb(&dir, 1)?.display());
    println!("{}", tree.tarball(&dir)?.display());
    Ok(())
}

/// Checks the package's shell scripts.
pub fn lint() -> Result<()> {
    packages::install(&["shellcheck"])?;
    let scripts = ["postinst", "prerm", "postrm"].map(|name| format!("deploy/debian/{name}"));
    command("shellcheck").args(scripts).run()
}

/// The files to install, as they lie below the prefix.
pub struct Tree(PathBuf);

impl Tree {
    /// Takes the programs from the last release build.
    pub fn lay_out() -> Result<Self> {
        let built = target_dir().join("release");
        let (tree, generated) = (Self(built.join("dist")), built.join("generated-docs"));
        let _ = fs::remove_dir_all(&tree.0);
        for (from, to) in FILES {
            tree.add(&root().join(from), to)?;
        }
        for (name, generate) in PROGRAMS {
            tree.add(&built.join(name), &format!("bin/{name}"))?;
            let _ = fs::remove_dir_all(&generated);
            fs::create_dir_all(&generated)?;
            command(built.join(name)).arg(generate).arg(&generated).run()?;
            for file in fs::read_dir(&generated)? {
                let file = file?;
                tree.add(&file.path(), &place_of(&file.file_name().to_string_lossy()))?;
            }
        }
        let pages = tree.0.join("share/man");
        command("gzip").args(["--best", "--no-name", "--recursive"]).arg(pages).run()?;
        Ok(tree)
    }

    fn add(&self, from: &Path, to: &str) -> Result<()> {
        let to = self.0.join(to);
        fs::create_dir_all(to.parent().unwrap_or(&self.0))?;
        command("cp").args(["--recursive", "--no-target-directory"]).args([from, &to]).run()
    }

    /// A package with a higher `revision` is an upgrade.
    pub fn deb(&self, dir: &Path, revision: u32) -> Result<PathBuf> {
        fs::create_dir_all(dir)?;
        let printed = command(packages::cargo_tool("cargo-deb", CARGO_DEB, |_| Ok(()))?)
            .args(["--package=xdpd", "--no-build", "--no-strip", "--locked", "--fast"])
            .arg(format!("--deb-revision={revision}"))
            .arg("--output")
            .arg(dir.join(""))
            .read()?;
        printed.lines().last().map(PathBuf::from).context("cargo-deb named no package")
    }

    pub fn tarball(&self, dir: &Path) -> Result<PathBuf> {
        let name = format!("xdpd-{}-{}-linux", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
        let tarball = dir.join(format!("{name}.tar.gz"));
        fs::create_dir_all(dir)?;
        command("tar")
            .args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0"])
            .args(["--mode=u=rwX,go=rX", &format!("--transform=s,^,{name}/,"), "--file"])
            .arg(&tarball)
            .args(["bin", "lib", "share"])
            .current_dir(&self.0)
            .run()?;
        Ok(tarball)
    }
}

/// Where a generated man page or completion script belongs.
fn place_of(name: &str) -> String {
    match name.rsplit_once('.') {
        Some((program, "bash")) => format!("share/bash-completion/completions/{program}"),
        Some((_, "fish")) => format!("share/fish/vendor_completions.d/{name}"),
        Some(_) => format!("share/man/man1/{name}"),
        None => format!("share/zsh/vendor-completions/{name}"),
    }
}
