//! `cargo xtask dist`: a Debian package and a tarball, both from one tree of files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::programs::Profile;
use crate::shell::{Run, command, root, target_dir};
use crate::{elf, packages, programs};

const CARGO_DEB: &str = "3.8.0";
const PROGRAMS: [(&str, &str); 2] = [("xdpd", "--generate-docs"), ("xdpctl", "generate-docs")];
const REQUIREMENTS: &str = "share/doc/xdpd/REQUIREMENTS";

/// Pairs of a path in the repository and its installed path below the prefix, which is /usr or
/// /usr/local.
const FILES: [(&str, &str); 17] = [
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
    ("CHANGELOG.md", "share/doc/xdpd/CHANGELOG.md"),
    ("docs", "share/doc/xdpd/docs"),
    ("LICENSE-MIT", "share/doc/xdpd/licenses/MIT"),
    ("LICENSE-APACHE", "share/doc/xdpd/licenses/Apache-2.0"),
    ("xdp-ebpf/LICENSE-GPL-2.0", "share/doc/xdpd/licenses/xdp-ebpf/GPL-2.0"),
];

pub fn run(arch: Arch) -> Result<()> {
    packages::install(packages::LAB)?;
    let mut dir = target_dir().join("dist");
    if arch != Arch::HOST {
        // Use a subfolder, so that `dist/xdpd_*.deb` is always a package that the host can install.
        dir.push(arch.to_string());
    }
    let tree = Tree::lay_out(arch)?;
    println!("{}", tree.deb(&dir, 1)?.display());
    println!("{}", tree.tarball(&dir)?.display());
    println!("{}", tree.requirements());
    Ok(())
}

/// Checks the package's shell scripts.
pub fn lint() -> Result<()> {
    packages::install(&["shellcheck"])?;
    let scripts = ["postinst", "prerm", "postrm"].map(|name| format!("deploy/debian/{name}"));
    command("shellcheck").args(scripts).run()
}

/// The files to install, laid out as they will be below the prefix.
pub struct Tree {
    root: PathBuf,
    arch: Arch,
    /// The oldest glibc version that can run the programs.
    glibc: String,
}

impl Tree {
    /// Builds the programs and collects the files. The host's build generates the man pages and
    /// completions.
    pub fn lay_out(arch: Arch) -> Result<Self> {
        for arch in [Arch::HOST, arch] {
            programs::build(arch, Profile::Release, &programs::TESTED)?;
        }
        let [built, host_built] =
            [arch, Arch::HOST].map(|arch| programs::bin_dir(arch, Profile::Release));
        let glibc = elf::glibc_needed(&PROGRAMS.map(|(name, _)| built.join(name)))?;
        let tree = Self { root: built.join("dist"), arch, glibc };
        let generated = built.join("generated-docs");
        let _ = fs::remove_dir_all(&tree.root);
        for (from, to) in FILES {
            tree.add(&root().join(from), to)?;
        }
        for (name, generate) in PROGRAMS {
            tree.add(&built.join(name), &format!("bin/{name}"))?;
            let _ = fs::remove_dir_all(&generated);
            fs::create_dir_all(&generated)?;
            command(host_built.join(name)).arg(generate).arg(&generated).run()?;
            for file in fs::read_dir(&generated)? {
                let file = file?;
                tree.add(&file.path(), &place_of(&file.file_name().to_string_lossy()))?;
            }
        }
        let pages = tree.root.join("share/man");
        command("gzip").args(["--best", "--no-name", "--recursive"]).arg(pages).run()?;
        fs::write(tree.root.join(REQUIREMENTS), tree.requirements() + "\n")?;
        Ok(tree)
    }

    fn requirements(&self) -> String {
        let (machine, glibc) = (self.arch.machine(), &self.glibc);
        format!("xdpd needs Linux 6.1 or newer on {machine}, and glibc {glibc} or newer.")
    }

    fn add(&self, from: &Path, to: &str) -> Result<()> {
        let to = self.root.join(to);
        fs::create_dir_all(to.parent().unwrap_or(&self.root))?;
        command("cp").args(["--recursive", "--no-target-directory"]).args([from, &to]).run()
    }

    /// Builds the .deb. A package with a higher `revision` installs as an upgrade.
    pub fn deb(&self, dir: &Path, revision: u32) -> Result<PathBuf> {
        fs::create_dir_all(dir)?;
        let printed = command(packages::cargo_tool("cargo-deb", CARGO_DEB, |_| Ok(()))?)
            .args(["--package=xdpd", "--no-build", "--no-strip", "--locked", "--fast"])
            .arg(format!("--deb-revision={revision}"))
            .args(
                (self.arch != Arch::HOST).then(|| format!("--target={}", self.arch.rust_target())),
            )
            .arg("--output")
            .arg(dir.join(""))
            .read()?;
        let deb = PathBuf::from(printed.lines().last().context("cargo-deb named no package")?);
        add_dependency(&deb, &format!("libc6 (>= {})", self.glibc))?;
        Ok(deb)
    }

    pub fn tarball(&self, dir: &Path) -> Result<PathBuf> {
        let name = format!("xdpd-{}-{}-linux", env!("CARGO_PKG_VERSION"), self.arch.machine());
        let tarball = dir.join(format!("{name}.tar.gz"));
        fs::create_dir_all(dir)?;
        command("tar")
            .args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0"])
            .args(["--mode=u=rwX,go=rX", &format!("--transform=s,^,{name}/,"), "--file"])
            .arg(&tarball)
            .args(["bin", "lib", "share"])
            .current_dir(&self.root)
            .run()?;
        Ok(tarball)
    }
}

/// Adds a dependency to a built package. cargo-deb has no flag for that, and in a cross build its
/// `$auto` names the cross compiler's glibc instead of the version that the programs need.
fn add_dependency(deb: &Path, dependency: &str) -> Result<()> {
    let unpacked = deb.with_extension("unpacked");
    let _ = fs::remove_dir_all(&unpacked);
    command("dpkg-deb").arg("--raw-extract").args([deb, &unpacked]).run()?;
    let path = unpacked.join("DEBIAN/control");
    let control = fs::read_to_string(&path)?;
    let (before, after) =
        control.split_once("\nDepends: ").context("the package has no Depends")?;
    fs::write(path, format!("{before}\nDepends: {dependency}, {after}"))?;
    let mut build = command("dpkg-deb");
    build.args(["--root-owner-group", "-Zxz", "-z1", "--build"]).args([&unpacked, deb]).read()?;
    Ok(fs::remove_dir_all(unpacked)?)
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
