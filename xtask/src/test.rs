//! `cargo xtask test`: the unit tests, the committed object, and the tests in real kernels.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

use crate::shell::{Run, as_root, cargo, target_dir};
use crate::vm::initramfs::Initramfs;
use crate::vm::kernel::{Kernel, SERIES};
use crate::{ebpf, packages, python, unpack, upgrade, vm};

const TOOLS: &[&str] = &["nftables", "openssl", "python3", "tcpdump", "tmux", "tshark"];
const GUEST_PROGRAMS: [&str; 6] = ["ip", "ethtool", "nft", "openssl", "setpriv", "prlimit"];
const GUEST_MODULES: [&str; 9] = [
    "veth",
    "virtio_pci",
    "virtio_net",
    "bonding",
    "8021q",
    "tun",
    "nf_tables",
    "sch_ingress",
    "cls_bpf",
];
/// The oldest kernel has the strictest verifier, and its tracepoints differ most from today's.
const ALWAYS_IN_A_GUEST: [&str; 5] =
    ["verifier::", "guest::", "parser::", "ledger::all_is_well", "ledger::a_cpumap_queue"];
/// Two NICs joined by a hub, which has no other port.
const GUEST_NICS: [&str; 8] = [
    "-netdev",
    "hubport,id=near,hubid=0",
    "-netdev",
    "hubport,id=far,hubid=0",
    "-device",
    "virtio-net-pci,netdev=near,romfile=",
    "-device",
    "virtio-net-pci,netdev=far,romfile=",
];

#[derive(Args)]
pub struct Options {
    /// Also run the kernel tests and the packaged service on Debian's 6.1 and 6.12, under QEMU
    #[arg(long)]
    vm: bool,
    /// With --vm, only this kernel
    #[arg(long, requires = "vm", value_parser = SERIES)]
    kernel: Option<String>,
    /// Run only the kernel tests whose names contain one of these; with --vm, only in the guests
    filters: Vec<String>,
}

/// What the kernel tests run.
struct Built {
    tests: PathBuf,
    bin_dir: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(&[packages::LAB, TOOLS].concat())?;
    let filters: Vec<&str> = options.filters.iter().map(String::as_str).collect();
    let built = build()?;
    if filters.is_empty() {
        ebpf::check_committed()?;
        cargo(&["test", "--release", "--locked", "--workspace"]).run()?;
    }
    if filters.is_empty() || filters.iter().any(|filter| "upgrade".contains(filter)) {
        upgrade::build_next_release(&built.bin_dir)?;
    }
    if filters.is_empty() || !options.vm {
        python::prepare()?;
        for service in ["fail2ban", "prometheus"] {
            unpack::debian_package(service, &built.bin_dir.join("debian"))?;
        }
        // One at a time: each counts packets exactly, and some fill both CPUs.
        as_root(&built.tests)?
            .args(["--test-threads=1", "--skip", "guest::"])
            .args(&filters)
            .run()?;
    }
    if options.vm {
        let is_chosen =
            |series: &&str| options.kernel.as_deref().is_none_or(|only| only == *series);
        for series in SERIES.into_iter().filter(is_chosen) {
            if filters != [vm::systemd::FILTER] {
                in_guest(series, &built, &filters)?;
            }
            if filters.is_empty() || filters.contains(&vm::systemd::FILTER) {
                vm::systemd::run(series)?;
            }
        }
    } else if filters.is_empty() {
        in_guest(SERIES[0], &built, &ALWAYS_IN_A_GUEST)?;
    }
    Ok(())
}

fn build() -> Result<Built> {
    cargo(&["build", "--release", "--locked", "--workspace"]).run()?;
    let messages = cargo(&["test", "--release", "--locked", "--workspace", "--test", "kernel"])
        .args(["--no-run", "--message-format=json-render-diagnostics"])
        .read()?;
    let tests = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        (message["target"]["name"] == "kernel")
            .then(|| message["executable"].as_str().map(PathBuf::from))?
    });
    let bin_dir = target_dir().join("release");
    ebpf::build_rivals(&bin_dir)?;
    Ok(Built { tests: tests.context("cargo built no kernel tests")?, bin_dir })
}

fn in_guest(series: &str, built: &Built, filters: &[&str]) -> Result<()> {
    let kernel = Kernel::fetch(series)?;
    println!("Booting Linux {}", kernel.release);
    let mut guest = Initramfs::new(&target_dir().join("vm").join(series))?;
    guest.add_modules(&kernel, &GUEST_MODULES)?;
    guest.add_program(&built.tests, "kernel-tests")?;
    GUEST_PROGRAMS.iter().try_for_each(|name| guest.add_host_program(name))?;
    for name in ["xdpd", "xdpctl", "xsk-consumer", upgrade::NEXT_RELEASE] {
        if built.bin_dir.join(name).exists() {
            guest.add_program(&built.bin_dir.join(name), name)?;
        }
    }
    guest.add_file(
        &built.bin_dir.join(ebpf::RIVALS),
        &Path::new("/usr/local/bin").join(ebpf::RIVALS),
    )?;
    guest.add_file(Path::new("/etc/ssl/openssl.cnf"), Path::new("/usr/lib/ssl/openssl.cnf"))?;
    let mut environment = String::from("XDPD_EMULATED=1");
    if let Some(data) = std::env::var_os("XDPD_TEST_DATA") {
        guest.add_file(Path::new(&data), Path::new("/data"))?;
        environment += " XDPD_TEST_DATA=/data";
    }
    let script = format!(
        "{environment} /usr/local/bin/kernel-tests --test-threads=1 --color=never --show-output --skip host:: {} \
         && echo {}\npoweroff -f",
        filters.join(" "),
        vm::SUCCESS
    );
    vm::boot(&kernel, &guest.pack(&script)?, 60, &GUEST_NICS)
}
