//! A guest with Debian 12 and its systemd, in which the packages are installed and tried.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::initramfs::Initramfs;
use super::kernel::Kernel;
use crate::dist::Tree;
use crate::packages;
use crate::shell::{Run, as_root, cache_dir, target_dir};

/// The filter of `cargo xtask test --vm` that chooses this guest.
pub const FILTER: &str = "systemd";
const CHECK: &str = "xdpd-service-check";

/// Services get mount namespaces, which need a root other than the initramfs. The package goes in
/// before systemd starts, as in a machine image, so that the service is part of the boot.
const BOOT: &str = "\
mkdir /debian && mount -t tmpfs -o mode=755 root /debian && tar -xf /debian.tar -C /debian
rm /debian.tar && cp -a /extra/. /debian && mount --move /dev /debian/dev
export PATH=/usr/sbin:/usr/bin:/bin
chroot /debian /usr/bin/dpkg --install /packages/first.deb > /dev/null
chroot /debian /usr/bin/systemctl --quiet mask getty.target proc-sys-fs-binfmt_misc.automount
exec switch_root /debian /lib/systemd/systemd --unit=check.service --show-status=error";

pub fn run(series: &str) -> Result<()> {
    let (kernel, dir) = (Kernel::fetch(series)?, target_dir().join("vm").join(FILTER));
    let mut guest = Initramfs::new(&dir)?;
    guest.add_modules(&kernel, &["veth"])?;
    guest.add_file(&debian()?, Path::new("/debian.tar"))?;

    let (tree, unit) = (Tree::lay_out()?, dir.join("check.service"));
    fs::write(&unit, check_unit())?;
    for (from, to) in [
        (tree.deb(&dir, 1)?, "packages/first.deb"),
        (tree.deb(&dir, 2)?, "packages/second.deb"),
        (tree.tarball(&dir)?, "packages/xdpd.tar.gz"),
        (target_dir().join("release").join(CHECK), "packages/check"),
        (unit, "etc/systemd/system/check.service"),
    ] {
        guest.add_file(&from, &Path::new("/extra").join(to))?;
    }
    println!("Booting Debian 12 with systemd, on Linux {}", kernel.release);
    super::boot(&kernel, &guest.pack(BOOT)?, 20, &[])
}

fn check_unit() -> String {
    format!(
        "[Unit]\nRequires=multi-user.target\nAfter=multi-user.target\n\
         SuccessAction=poweroff-immediate\nFailureAction=poweroff-immediate\n\
         [Service]\nType=oneshot\nEnvironment=XDPD_EMULATED=1\nStandardOutput=tty\n\
         ExecStart=/packages/check\nExecStart=echo {}\n",
        super::SUCCESS
    )
}

/// The archive of a minimal system, made once and kept in the cache.
fn debian() -> Result<PathBuf> {
    let archive = cache_dir()?.join("debian-12.tar");
    if !archive.exists() {
        packages::install(&["mmdebstrap"])?;
        let draft = archive.with_extension("part.tar");
        as_root("mmdebstrap")?
            .args(["--variant=essential", "--include=systemd,iproute2,ethtool,openssl"])
            .args(["--dpkgopt=path-exclude=/usr/share/locale/*", "bookworm"])
            .arg(&draft)
            .arg("deb http://deb.debian.org/debian bookworm main")
            .run()?;
        fs::rename(draft, &archive)?;
    }
    Ok(archive)
}
