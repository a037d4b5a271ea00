//! Fills a guest with the kernel tests and what they need, and runs them there.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::guest::Guest;
use super::initramfs::Initramfs;
use super::kernel::Kernel;
use crate::arch::Arch;
use crate::dist::Tree;
use crate::programs::{Profile, TestPrograms};
use crate::shell::{Run, command, target_dir};
use crate::{ebpf, programs, release};

const TOOLS: [&str; 8] = ["ip", "ss", "tc", "ethtool", "nft", "openssl", "setpriv", "prlimit"];
const MODULES: [&str; 22] = [
    "inet_diag",
    "tcp_diag",
    "udp_diag",
    "ip_vs",
    "ip_vs_rr",
    "cls_u32",
    "nf_conntrack_netlink",
    "nft_chain_nat",
    "nft_ct",
    "nft_masq",
    "nft_nat",
    "bridge",
    "vxlan",
    "xfrm_user",
    "veth",
    "virtio_pci",
    "bonding",
    "8021q",
    "tun",
    "nf_tables",
    "sch_ingress",
    "cls_bpf",
];

/// Runs `tests`, which are pairs of a test program's name and a test's name. `built` holds the
/// host's test programs, and `release` is the folder of the host's build of the last release.
pub fn run(
    guest: Guest,
    built: &TestPrograms,
    tests: &[(&str, &str)],
    release: Option<&Path>,
) -> Result<()> {
    let (arch, dir) = (guest.arch(), target_dir().join("vm").join(guest.name()));
    let kernel = Kernel::fetch(arch, guest.series())?;
    let mut files = Initramfs::new(arch, &dir)?;
    files.add_modules(&kernel, &[&MODULES[..], &[guest.driver()]].concat())?;
    TOOLS.iter().try_for_each(|name| files.add_tool(name))?;
    files.add_service_tool("ipvsadm")?;
    files.add_file(Path::new("/etc/ssl/openssl.cnf"), Path::new("/usr/lib/ssl/openssl.cnf"))?;

    let mut built = built.clone();
    if arch != Arch::HOST {
        programs::build(arch, Profile::Quick, &programs::TESTED)?;
        built = programs::build_kernel_tests(arch)?;
    }
    for name in programs::TESTED {
        files.add_program(&programs::bin_dir(arch, Profile::Quick).join(name), name)?;
    }
    let host_built = programs::bin_dir(Arch::HOST, Profile::Quick);
    let baselines = Path::new("/usr/local/bin").join(ebpf::BASELINES);
    files.add_file(&host_built.join(ebpf::BASELINES), &baselines)?;
    let mut steps = Vec::new();
    if guest == Guest::Arm64 {
        steps = use_packages(&files, arch, &dir.join("packages"))?;
    } else {
        for program in release.iter().flat_map(|home| release::PROGRAMS.map(|name| home.join(name)))
        {
            files.add_program(&program, &program.strip_prefix(&host_built)?.to_string_lossy())?;
        }
    }

    let mut environment = String::from("XDPD_EMULATED=1");
    if let Some(data) = std::env::var_os("XDPD_TEST_DATA") {
        files.add_file(Path::new(&data), Path::new("/data"))?;
        environment += " XDPD_TEST_DATA=/data";
    }
    for (program, path) in built {
        let own = tests.iter().filter(|(owner, _)| *owner == program);
        let names: Vec<&str> = own.map(|&(_, name)| name).collect();
        if !names.is_empty() {
            files.add_program(&path, &format!("{program}-tests"))?;
            steps.push(format!(
                "{environment} /usr/local/bin/{program}-tests --test-threads=1 --color=never --show-output --exact {}",
                names.join(" ")
            ));
        }
    }
    let script = format!("{} && echo {}\npoweroff -f", steps.join(" && "), super::SUCCESS);
    println!("Booting Linux {} with {}", kernel.release, guest.driver());
    let hardware = guest.hardware();
    super::boot(&kernel, &files.pack(&script)?, 60, &hardware.split(' ').collect::<Vec<_>>())
}

/// Replaces the built programs with those from the .deb. Returns shell commands that check the
/// tarball's programs.
fn use_packages(files: &Initramfs, arch: Arch, dir: &Path) -> Result<Vec<String>> {
    let _ = fs::remove_dir_all(dir);
    let tree = Tree::lay_out(arch)?;
    command("dpkg-deb").arg("--extract").arg(tree.deb(dir, 1)?).arg(dir).run()?;
    files.add_file(&tree.tarball(dir)?, Path::new("/xdpd.tar.gz"))?;
    let mut steps = vec!["tar -xzf /xdpd.tar.gz -C /tmp".to_owned()];
    for name in ["xdpd", "xdpctl"] {
        files.add_program(&dir.join("usr/bin").join(name), name)?;
        steps.push(format!("/tmp/xdpd-*/bin/{name} --version"));
    }
    Ok(steps)
}
