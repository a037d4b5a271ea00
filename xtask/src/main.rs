//! Builds, tests, measures and packages xdpd. Each task installs what it needs.

mod ebpf;
mod packages;
mod shell;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed eBPF object
    BuildEbpf,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::BuildEbpf => ebpf::refresh(shell::root()),
    }
}
