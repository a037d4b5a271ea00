//! `cargo xtask test`: the unit tests, the committed object, and the tests in real kernels.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::selection::{Selection, needs_releases};
use crate::shell::{Run, as_root, cargo, command, target_dir};
use crate::vm::initramfs::Initramfs;
use crate::vm::kernel::{Kernel, SERIES};
use crate::{ebpf, packages, python, releases, unpack, vm};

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
    /// Run only the kernel tests whose names contain one of these; with --vm, only in the guests.
    /// One that matches no test is an error
    filters: Vec<String>,
}

/// What the kernel tests run.
struct Built {
    tests: PathBuf,
    bin_dir: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(&[packages::LAB, TOOLS].concat())?;
    let built = build()?;
    let listing = command(&built.tests).args(["--list", "--format=terse"]).read()?;
    let mut tests: Vec<&str> = listing.lines().filter_map(|it| it.strip_suffix(": test")).collect();
    let not_run = releases::missing_from_history().map(|commit| {
        tests.retain(|test| !needs_releases(test));
        format!(
            "The compatibility tests did not run: they need the commit {commit} from git history."
        )
    });
    let outcome = Selection::of(&tests, &options.filters, options.vm)
        .and_then(|chosen| run_selection(options, &built, &chosen));
    not_run.iter().for_each(|note| println!("{note}"));
    outcome
}

fn run_selection(options: &Options, built: &Built, chosen: &Selection<'_>) -> Result<()> {
    if options.filters.is_empty() {
        ebpf::check_committed()?;
        cargo(&["test", "--release", "--locked", "--workspace"]).run()?;
    }
    let releases = match chosen.all().any(needs_releases) {
        true => releases::build(&built.bin_dir)?,
        false => Vec::new(),
    };
    // With no name at all, the test program would run everything.
    if !chosen.on_host.is_empty() {
        python::prepare()?;
        for package in ["fail2ban", "libfaketime", "prometheus"] {
            unpack::debian_package(package, &built.bin_dir.join("debian"))?;
        }
        // One at a time: each counts packets exactly, and some fill both CPUs.
        let mut tests = as_root(&built.tests)?;
        let status = tests.args(["--test-threads=1", "--exact"]).args(&chosen.on_host).status()?;
        ensure!(status.success(), "the kernel tests failed: {status}");
    }
    let is_chosen = |series: &&str| options.kernel.as_deref().is_none_or(|only| only == *series);
    for series in
        SERIES.into_iter().take(if options.vm { SERIES.len() } else { 1 }).filter(is_chosen)
    {
        if !chosen.in_guests.is_empty() {
            in_guest(series, built, &releases, &chosen.in_guests)?;
        }
        if chosen.systemd {
            vm::systemd::run(series)?;
        }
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
    ebpf::build_baselines(&bin_dir)?;
    Ok(Built { tests: tests.context("cargo built no kernel tests")?, bin_dir })
}

fn in_guest(series: &str, built: &Built, releases: &[PathBuf], tests: &[&str]) -> Result<()> {
    let kernel = Kernel::fetch(series)?;
    println!("Booting Linux {}", kernel.release);
    let mut guest = Initramfs::new(&target_dir().join("vm").join(series))?;
    guest.add_modules(&kernel, &GUEST_MODULES)?;
    guest.add_program(&built.tests, "kernel-tests")?;
    GUEST_PROGRAMS.iter().try_for_each(|name| guest.add_host_program(name))?;
    let own = ["xdpd", "xdpctl", "xsk-consumer"].map(|name| built.bin_dir.join(name));
    let released = releases.iter().flat_map(|home| releases::PROGRAMS.map(|name| home.join(name)));
    for program in own.into_iter().chain(released) {
        guest.add_program(&program, &program.strip_prefix(&built.bin_dir)?.to_string_lossy())?;
    }
    guest.add_file(
        &built.bin_dir.join(ebpf::BASELINES),
        &Path::new("/usr/local/bin").join(ebpf::BASELINES),
    )?;
    guest.add_file(Path::new("/etc/ssl/openssl.cnf"), Path::new("/usr/lib/ssl/openssl.cnf"))?;
    let mut environment = String::from("XDPD_EMULATED=1");
    if let Some(data) = std::env::var_os("XDPD_TEST_DATA") {
        guest.add_file(Path::new(&data), Path::new("/data"))?;
        environment += " XDPD_TEST_DATA=/data";
    }
    let script = format!(
        "{environment} /usr/local/bin/kernel-tests --test-threads=1 --color=never --show-output --exact {} \
         && echo {}\npoweroff -f",
        tests.join(" "),
        vm::SUCCESS
    );
    vm::boot(&kernel, &guest.pack(&script)?, 60, &GUEST_NICS)
}
