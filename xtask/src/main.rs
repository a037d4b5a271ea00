//! Builds, tests, measures and packages xdpd. Each task installs what it needs.

mod apt;
mod arch;
mod dist;
mod ebpf;
mod elf;
mod packages;
mod programs;
mod python;
mod release;
mod shell;
mod tests;
mod toolchain;
mod unpack;
mod vm;

use anyhow::Result;
use clap::Parser;

use arch::Arch;
use programs::Profile;
use shell::{Run, as_root, cargo, root, target_dir};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show xdpd at work, between namespaces that are made for it and removed afterwards
    Demo,
    /// Run the unit tests, and the kernel tests on this machine
    Test(tests::Options),
    /// Check formatting and lints, of the eBPF programs too
    Lint,
    /// Measure xdpd against its peers; see `cargo xtask bench -- --help`
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Rebuild the committed eBPF object
    BuildEbpf,
    /// Build a Debian package and a tarball, in target/dist
    Dist {
        /// The architecture to build for
        #[arg(long, value_enum, default_value_t = Arch::HOST)]
        arch: Arch,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => in_lab("xdpd-demo", &["nftables"], &[]),
        Task::Test(options) => tests::run(&options),
        Task::Lint => lint(),
        Task::Bench { arguments } => {
            ebpf::build_baselines(&programs::bin_dir(Arch::HOST, Profile::Release))?;
            for release in [release::FIRST, release::LAST] {
                if release.is_in_history() {
                    release.build(Profile::Release)?;
                } else {
                    println!("The comparison with {} needs it from git history.", release.commit);
                }
            }
            unpack::services(Profile::Release, &["etcd-client", "etcd-server", "nginx"])?;
            unpack::with_libraries(Profile::Release, "dpdk-dev")?;
            let tools = ["xdp-tools", "nftables", "ipset", "iptables", "openssl", "time"];
            in_lab("xdpd-bench", &tools, &arguments)
        }
        Task::BuildEbpf => ebpf::refresh(),
        Task::Dist { arch } => dist::run(arch),
    }
}

/// Builds everything, and runs one of the lab's programs as root.
fn in_lab(program: &str, tools: &[&str], arguments: &[String]) -> Result<()> {
    packages::install(&[packages::LAB, tools].concat())?;
    programs::build(Arch::HOST, Profile::Release, &[&programs::TESTED[..], &[program]].concat())?;
    as_root(programs::bin_dir(Arch::HOST, Profile::Release).join(program))?.args(arguments).run()
}

fn lint() -> Result<()> {
    packages::install(packages::LAB)?;
    for folder in [".", "xdp-ebpf", "xdpd/fuzz"] {
        cargo(&["fmt", "--all", "--check"]).current_dir(root().join(folder)).run()?;
    }
    let clippy = |targets: &[&str]| {
        // Use the tests' profile, to share compiled proc macros and build scripts with them.
        let mut clippy = cargo(&["clippy"]);
        clippy.args(Profile::Quick.flags()).args(targets).args(["--", "-D", "warnings"]);
        clippy.env("CARGO_TARGET_DIR", target_dir());
        clippy
    };
    clippy(&["--all-targets"]).run()?;
    clippy(&programs::KERNEL_TESTS.map(|name| ["--test", name]).concat()).run()?;
    // Clippy builds the fuzz crate's SQLite and libFuzzer but never links them, so do not optimize
    // them.
    let unoptimized = [("CFLAGS", "-O0"), ("CXXFLAGS", "-O0")];
    clippy(&[]).current_dir(root().join("xdpd/fuzz")).envs(unoptimized).run()?;
    python::lint()?;
    dist::lint()?;
    ebpf::clippy()
}
