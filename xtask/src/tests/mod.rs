//! `cargo xtask test`: the unit tests, the committed object, and the tests in real kernels.

mod marks;
mod runner;
mod selection;

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use anyhow::Result;
use clap::Args;

use crate::arch::Arch;
use crate::programs::{Profile, TestPrograms};
use crate::shell::{Run, cargo};
use crate::vm::guest::Guest;
use crate::{ebpf, packages, programs, python, release, unpack, vm};
use marks::{Mark, Test};
use selection::{Scope, Selection};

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
    "wireguard-go",
    "wireguard-tools",
];
/// Services that need libraries which a plain Debian lacks.
const SERVICES_WITH_LIBRARIES: &[&str] = &["ngtcp2-client", "ngtcp2-server", "nsd", "unbound"];

#[derive(Args)]
pub struct Options {
    /// Run only what the plain command leaves out: the upgrade from the last release, and the
    /// verifier and driver tests on Linux 6.1
    #[arg(long, conflicts_with = "vm")]
    compat: bool,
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
        match self.kernel {
            Some(guest) => Scope::Only(guest),
            None if self.vm => Scope::AllGuests,
            None if self.compat => Scope::Compat,
            None => Scope::Host,
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let has_unit_tests =
        options.filters.is_empty() && matches!(options.scope(), Scope::Host | Scope::AllGuests);
    packages::install(packages::LAB)?;
    // Download while the workspace compiles, since downloads need little CPU.
    let built = in_parallel(fetch_tools, || {
        programs::build(Arch::HOST, Profile::Quick, &programs::TESTED)?;
        programs::build_kernel_tests(Arch::HOST)
    })?
    .1;
    if has_unit_tests {
        ebpf::check_committed()?;
        cargo(&["test"]).args(Profile::Quick.flags()).run()?;
    }
    let (mut tests, mut not_run) = (Vec::new(), Vec::new());
    for (name, path) in &built {
        tests.extend(marks::list_tests(name, path)?);
    }
    if !release::LAST.is_in_history() {
        let commit = release::LAST.commit;
        tests.retain(|test| !test.has(Mark::Release));
        not_run.push(format!("The upgrade tests need the commit {commit} from git history."));
    }
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    if kernel.split(['.', '-']).filter_map(|number| number.parse::<u32>().ok()).lt([6, 18]) {
        tests.retain(|test| !test.has(Mark::Linux6_18));
        not_run.push("The tests of short first buffers and attach types need Linux 6.18.".into());
    }
    let outcome = Selection::of(&tests, &options.filters, options.scope())
        .and_then(|chosen| run_selection(&built, &chosen));
    not_run.iter().for_each(|note| println!("{note} They did not run."));
    outcome
}

/// Installs and builds everything that the kernel tests need besides the workspace's own programs.
fn fetch_tools() -> Result<()> {
    packages::install(TOOLS)?;
    python::prepare()?;
    unpack::services(Profile::Quick, SERVICES)?;
    for name in SERVICES_WITH_LIBRARIES {
        unpack::with_libraries(Profile::Quick, name)?;
    }
    ebpf::build_baselines(&programs::bin_dir(Arch::HOST, Profile::Quick))
}

/// Runs `background` on another thread while `foreground` runs on this one.
fn in_parallel<A: Send, B>(
    background: impl FnOnce() -> Result<A> + Send,
    foreground: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let background = scope.spawn(background);
        let foreground = foreground();
        Ok((background.join().unwrap_or_else(|cause| resume_unwind(cause))?, foreground?))
    })
}

fn run_selection(programs: &TestPrograms, chosen: &Selection<'_>) -> Result<()> {
    let needs_release = |test: &&Test| test.has(Mark::Release);
    let on_host =
        |tests: &[&Test]| if tests.is_empty() { Ok(()) } else { runner::run(programs, tests) };
    let in_guests = |guests: &[&(Guest, Vec<&Test>)], release: Option<&Path>| {
        guests.iter().try_for_each(|(guest, tests)| {
            let names: Vec<_> = tests.iter().map(|test| (test.program, &*test.name)).collect();
            vm::kernel_tests::run(*guest, programs, &names, release)
        })
    };
    let (later, first): (Vec<_>, Vec<_>) = chosen.on_host.iter().copied().partition(needs_release);
    let (later_guests, first_guests): (Vec<_>, Vec<_>) =
        chosen.in_guests.iter().partition(|(_, tests)| tests.iter().any(needs_release));
    on_host(&first)?;
    // A guest leaves most of a CPU idle, so build the release while it runs.
    let is_release_needed = chosen.all().any(|test| needs_release(&test));
    let build = || is_release_needed.then(|| release::LAST.build(Profile::Quick)).transpose();
    let (built, ()) = in_parallel(build, || in_guests(&first_guests, None))?;
    on_host(&later)?;
    in_guests(&later_guests, built.as_deref())?;
    chosen.systemd.iter().try_for_each(|series| vm::systemd::run(series))
}
