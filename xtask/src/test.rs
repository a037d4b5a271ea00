//! `cargo xtask test`: the unit tests, the committed object, and the tests in real kernels.

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, ensure};
use clap::Args;

use crate::arch::Arch;
use crate::programs::Profile;
use crate::selection::{Scope, Selection, mostly_waits, needs_linux_6_18, needs_releases};
use crate::shell::{Run, as_root, cargo, command};
use crate::vm::guest::Guest;
use crate::{ebpf, packages, programs, python, releases, unpack, vm};

const TOOLS: &[&str] = &["nftables", "openssl", "python3", "tcpdump", "tmux", "tshark"];
const SERVICES: &[&str] = &[
    "crowdsec",
    "etcd-client",
    "etcd-server",
    "fail2ban",
    "libfaketime",
    "nfdump",
    "nfdump-sflow",
    "nginx",
    "prometheus",
    "tinyproxy-bin",
];

#[derive(Args)]
pub struct Options {
    /// Also run the kernel tests in every QEMU guest, and the packaged service on 6.1 and 6.12
    #[arg(long)]
    vm: bool,
    /// With --vm, only this guest
    #[arg(long, requires = "vm", value_enum)]
    kernel: Option<Guest>,
    /// Run only the kernel tests whose names contain one of these; with --vm, only in the guests.
    /// One that matches no test is an error
    filters: Vec<String>,
}

impl Options {
    fn scope(&self) -> Scope {
        self.kernel.map_or(if self.vm { Scope::AllGuests } else { Scope::Routine }, Scope::Only)
    }
}

pub fn run(options: &Options) -> Result<()> {
    packages::install(&[packages::LAB, TOOLS].concat())?;
    programs::build(Arch::HOST, Profile::Quick, &programs::TESTED)?;
    let program = programs::build_kernel_tests(Arch::HOST)?;
    ebpf::build_baselines(&programs::bin_dir(Arch::HOST, Profile::Quick))?;
    let listing = command(&program).args(["--list", "--format=terse"]).read()?;
    let mut tests: Vec<&str> = listing.lines().filter_map(|it| it.strip_suffix(": test")).collect();
    let not_run = releases::missing_from_history().map(|commit| {
        tests.retain(|test| !needs_releases(test));
        format!(
            "The compatibility tests did not run: they need the commit {commit} from git history."
        )
    });
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let is_too_old = release.split(['.', '-']).filter_map(|it| it.parse::<u32>().ok()).lt([6, 18]);
    tests.retain(|test| !(is_too_old && needs_linux_6_18(test)));
    let outcome = Selection::of(&tests, &options.filters, options.scope())
        .and_then(|chosen| run_selection(options, &program, &chosen));
    not_run.iter().for_each(|note| println!("{note}"));
    if is_too_old {
        println!("The tests of short first buffers did not run: they need Linux 6.18 on the host.");
    }
    outcome
}

fn run_selection(options: &Options, program: &Path, chosen: &Selection<'_>) -> Result<()> {
    if options.filters.is_empty() && options.kernel.is_none() {
        ebpf::check_committed()?;
        cargo(&["test"]).args(Profile::Quick.flags()).run()?;
    }
    let (later, first): (Vec<_>, Vec<_>) = chosen.on_host.iter().partition(|it| needs_releases(it));
    run_on_host(program, &first)?;
    let (later_guests, first_guests): (Vec<_>, Vec<_>) =
        chosen.in_guests.iter().partition(|(_, tests)| tests.iter().any(|it| needs_releases(it)));
    let run_in = |guests: &[&(Guest, Vec<&str>)], releases: &[PathBuf]| {
        guests.iter().try_for_each(|it| vm::kernel_tests::run(it.0, program, &it.1, releases))
    };
    // A guest leaves most of a CPU idle, which builds the releases meanwhile.
    let releases = thread::scope(|scope| {
        let is_needed = chosen.all().any(needs_releases);
        let building = is_needed.then(|| scope.spawn(|| releases::build(Profile::Quick)));
        run_in(&first_guests, &[])?;
        building.map_or(Ok(Vec::new()), |it| it.join().unwrap_or_else(|cause| resume_unwind(cause)))
    })?;
    run_on_host(program, &later)?;
    run_in(&later_guests, &releases)?;
    chosen.systemd.iter().try_for_each(|series| vm::systemd::run(series))
}

fn run_on_host(program: &Path, tests: &[&str]) -> Result<()> {
    if tests.is_empty() {
        return Ok(());
    }
    python::prepare()?;
    unpack::services(Profile::Quick, SERVICES)?;
    // The others go one at a time: each counts packets exactly, and some fill both CPUs.
    let (waiting, others): (Vec<_>, Vec<_>) = tests.iter().partition(|test| mostly_waits(test));
    let mut failures = Vec::new();
    // With no name at all, the test program would run everything.
    for (tests, threads) in [(waiting, 6), (others, 1)].into_iter().filter(|it| !it.0.is_empty()) {
        let mut run = as_root(program)?;
        let status = run
            .arg(format!("--test-threads={threads}"))
            .arg("--exact")
            .args::<_, &str>(tests)
            .status()?;
        failures.extend((!status.success()).then_some(status));
    }
    ensure!(failures.is_empty(), "the kernel tests failed: {}", failures[0]);
    Ok(())
}
