//! A guest with Debian 12 and its systemd, in which the packages are installed and tried.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::guest::Guest;
use super::initramfs::Initramfs;
use super::kernel::Kernel;
use crate::arch::Arch;
use crate::dist::Tree;
use crate::programs::Profile;
use crate::shell::{Run, as_root, cache_dir, command, target_dir};
use crate::{packages, programs};

/// The filter of `cargo xtask test --vm` that chooses this guest.
pub const FILTER: &str = "systemd";
const CHECK: &str = "xdpd-service-check";
const PACKAGES: [&str; 5] = ["ethtool", "ifupdown", "iproute2", "openssl", "systemd"];

/// Services get mount namespaces, which need a root other than the initramfs.
const IN_MEMORY: &str = "mount -t tmpfs -o mode=755 root /debian";
/// Mounts the disk, and creates veths that act as NICs present at boot, with all their channels.
const ON_DISK: &str = "\
mount -t ext4 /dev/vda /debian
for name in narrow half; do
/usr/local/bin/ip link add $name numrxqueues 4 numtxqueues 4 type veth \
peer name $name-far numrxqueues 4 numtxqueues 2
done";
/// Installs the package before systemd starts, as in a machine image, so that the service is part
/// of the boot.
const BOOT: &str = "\
export PATH=/usr/sbin:/usr/bin:/bin
if [ ! -e /debian/packages ]; then
tar -xf /debian.tar -C /debian && cp -a /extra/. /debian && mount --bind /dev /debian/dev
chroot /debian /usr/bin/dpkg --install /packages/first.deb > /dev/null
chroot /debian /usr/bin/systemctl --quiet mask getty.target proc-sys-fs-binfmt_misc.automount
umount /debian/dev
fi
rm /debian.tar && mount --move /dev /debian/dev
exec switch_root /debian /lib/systemd/systemd --unit=check.service --show-status=error";

pub fn run(series: &str) -> Result<()> {
    let (kernel, dir) = (Kernel::fetch(Arch::HOST, series)?, target_dir().join("vm").join(FILTER));
    fs::create_dir_all(&dir)?;
    programs::build(Arch::HOST, Profile::Release, &[CHECK])?;
    let tree = Tree::lay_out(Arch::HOST)?;
    let packages = [
        (tree.deb(&dir, 1)?, "packages/first.deb"),
        (tree.deb(&dir, 2)?, "packages/second.deb"),
        (tree.tarball(&dir)?, "packages/xdpd.tar.gz"),
        (programs::bin_dir(Arch::HOST, Profile::Release).join(CHECK), "packages/check"),
    ];
    let pack = |modules: &[&str], root: &str, check: String| {
        let (mut guest, unit) = (Initramfs::new(Arch::HOST, &dir)?, dir.join("check.service"));
        guest.add_modules(&kernel, modules)?;
        guest.add_tool("ip")?;
        guest.add_file(&debian()?, Path::new("/debian.tar"))?;
        fs::write(&unit, check)?;
        for (from, to) in packages.iter().chain([&(unit, "etc/systemd/system/check.service")]) {
            guest.add_file(from, &Path::new("/extra").join(to))?;
        }
        guest.pack(&format!("mkdir /debian\n{root}\n{BOOT}"))
    };
    println!("Booting Debian 12 with systemd, on Linux {}", kernel.release);
    super::boot(
        &kernel,
        &pack(&["veth"], IN_MEMORY, check_unit("", "poweroff-immediate"))?,
        20,
        &[],
    )?;

    // Choose NICs whose driver has no XDP at a jumbo MTU on this kernel.
    let nics = if series == Guest::Oldest.series() { Guest::Oldest } else { Guest::Vmxnet3 };
    let modules = ["veth", "virtio_pci", "virtio_blk", nics.driver()];
    let (initramfs, disk) =
        (pack(&modules, ON_DISK, check_unit("reboot", "reboot"))?, dir.join("disk"));
    packages::install(&["e2fsprogs"])?;
    fs::File::create(&disk)?.set_len(1 << 30)?;
    command("mkfs.ext4").arg("-q").arg(&disk).run()?;
    let drive = format!(
        "if=virtio,format=raw,cache=unsafe,file={}",
        disk.to_string_lossy().replace(',', ",,")
    );
    let nics = nics.hardware();
    let arguments: Vec<&str> = nics.split(' ').chain(["-drive", &drive]).collect();
    // QEMU ends when the guest reboots, and is started again on the same disk.
    for moment in ["before", "after"] {
        println!("Booting it from a disk, {moment} a reboot");
        super::boot(&kernel, &initramfs, 10, &arguments)?;
    }
    Ok(fs::remove_file(disk)?)
}

fn check_unit(argument: &str, then: &str) -> String {
    format!(
        "[Unit]\nRequires=multi-user.target\nAfter=multi-user.target\n\
         SuccessAction={then}\nFailureAction=poweroff-immediate\n\
         [Service]\nType=oneshot\nEnvironment=XDPD_EMULATED=1\nStandardOutput=tty\n\
         ExecStart=/packages/check {argument}\nExecStart=echo {}\n",
        super::SUCCESS
    )
}

/// Returns the archive of a minimal Debian system, which is built once and cached.
fn debian() -> Result<PathBuf> {
    let archive = cache_dir()?.join(format!("debian-12+{}.tar", PACKAGES.join("+")));
    if !archive.exists() {
        packages::install(&["mmdebstrap"])?;
        let draft = archive.with_extension("part.tar");
        as_root("mmdebstrap")?
            .args(["--variant=essential", &format!("--include={}", PACKAGES.join(","))])
            .args(["--dpkgopt=path-exclude=/usr/share/locale/*", "bookworm"])
            .arg(&draft)
            .arg("deb http://deb.debian.org/debian bookworm main")
            .run()?;
        fs::rename(draft, &archive)?;
    }
    Ok(archive)
}
