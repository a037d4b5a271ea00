//! Measures xdpd against its peers. docs/performance.md describes the method.

mod driver;
mod figure;
#[allow(dead_code)]
#[path = "../../../../../xdp-ebpf/rivals/layout.rs"]
mod layout;
mod packets;
mod prefixes;
mod report;
mod rules;
#[allow(dead_code)]
mod subject;
mod workload;

use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

use report::Report;

/// A name, what it measures, and how.
type Experiment = (&'static str, &'static str, fn(&mut Report));

const EXPERIMENTS: &[Experiment] = &[
    ("udp9", "dropping a UDP port, against xdp-filter", packets::udp9),
    ("sources", "10,000 addresses, against xdp-filter", packets::sources),
    ("ipv4", "a million IPv4 prefixes, against the kernel's LPM trie", packets::ipv4),
    ("ipv6", "200,000 IPv6 prefixes, against the kernel's LPM trie", packets::ipv6),
    ("sets", "eight sets against one", packets::sets),
    ("classbench", "10,000 rules, against one LPM lookup", rules::classbench),
    ("cpu", "steering to CPUs, against a minimal program", packets::cpu),
    ("forward", "forwarding, against a minimal program", packets::forward),
];

/// Measures xdpd against its peers, in namespaces that are made for it.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// What to measure; everything if left out
    #[arg(value_parser = names())]
    experiments: Vec<String>,
}

fn names() -> PossibleValuesParser {
    EXPERIMENTS.iter().map(|&(name, about, _)| PossibleValue::new(name).help(about)).into()
}

fn main() -> ExitCode {
    let options = Options::parse();
    let is_chosen = |name: &str| {
        options.experiments.is_empty() || options.experiments.iter().any(|chosen| chosen == name)
    };
    let (mut report, mut failed) = (Report::default(), Vec::new());
    for &(name, about, experiment) in EXPERIMENTS.iter().filter(|(name, ..)| is_chosen(name)) {
        let start = Instant::now();
        // An experiment's namespaces, pins and daemons end with its thread.
        if thread::scope(|scope| scope.spawn(|| experiment(&mut report)).join()).is_err() {
            failed.push(name);
        }
        eprintln!("{name}: {about} ({:.1} s)", start.elapsed().as_secs_f64());
    }
    for table in &report.tables {
        println!("\n{}", table.markdown());
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("These failed, and their figures are missing: {}", failed.join(", "));
    ExitCode::FAILURE
}
