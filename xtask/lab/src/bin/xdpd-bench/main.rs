//! Measures xdpd against its peers. docs/performance.md describes the method.

mod control_plane;
mod floods;
mod harness;
mod inputs;
mod packet_costs;
mod results;

use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

use control_plane::{bans, fleet, loading, rule_changes, stalls};
use floods::{cookies, dropping, guarding, networks, redirecting};
use packet_costs::{dpdk, guard, packets, release, scaling, sockets, steps, tracepoints};
use results::output;
use results::report::Report;

/// An experiment's name, its description, and the function that runs it.
type Experiment = (&'static str, &'static str, fn(&mut Report));

const EXPERIMENTS: &[Experiment] = &[
    ("udp9", "dropping a UDP port, against xdp-filter", packets::udp9),
    ("sources", "10,000 addresses, against xdp-filter", packets::sources),
    // These run before the large LPM tries, whose freed nodes could scatter a small trie in memory.
    ("classbench", "10,000 rules, against one LPM lookup", packets::classbench),
    ("release", "a packet's cost, against the last release", release::datapath),
    ("limits", "floods that meet a limit, against the first release", release::limited),
    ("portless", "dropping ICMP and fragments, against the first release", release::portless),
    ("near-misses", "the hardest rules, against the first release", release::near_misses),
    ("rules", "cost against rules", scaling::rules),
    ("ipv4", "a million IPv4 prefixes, against the kernel's LPM trie", packets::ipv4),
    ("ipv6", "200,000 IPv6 prefixes, against the kernel's LPM trie", packets::ipv6),
    ("sets", "eight sets against one", packets::sets),
    ("cpu", "steering to CPUs, against a minimal program", packets::cpu),
    ("forward", "forwarding, against a minimal program", packets::forward),
    ("established", "`state` on a connection, against a minimal program", sockets::established),
    ("cookie", "making a SYN cookie, against a minimal program", sockets::cookie),
    ("guard-drops", "a packet that the guard drops, against a plain drop", guard::drops),
    ("guard-calm", "calm traffic with the guard on, against the last release", guard::calm),
    ("guard-victims", "a flood's packet with 256 victims, against one victim", guard::victims),
    ("dpdk", "rules and prefixes, against DPDK in user space", dpdk::dpdk),
    ("ipset", "a million prefixes on veth, against ipset", dropping::blocklist),
    ("unused", "the instructions that features add, used and unused", steps::unused),
    ("nftables", "10,000 rules on veth, against nftables", dropping::many_rules),
    ("load", "loading 1 and 10 million prefixes, against nft", loading::load),
    ("backup", "a backup and a restore, against a load", loading::backup),
    ("ban", "one ban into a full set and into an empty one", bans::ban),
    ("limit-ban", "the time until a limit's ban is in force", bans::limit_ban),
    ("stream", "streamed bans, against an xdp-filter loop", bans::stream),
    ("prefixes", "cost against prefixes, for each kind of table", scaling::prefixes),
    ("steps", "each step's cost, on one CPU and on two", steps::steps),
    ("tracepoints", "each tracepoint's cost, against an empty program", tracepoints::tracepoints),
    ("rule-change", "the time until a new rule is in force", rule_changes::rule_change),
    ("interfaces", "changes with 200 interfaces, against those with one", rule_changes::interfaces),
    ("slowest-ban", "the slowest ban during other work, against an idle one", stalls::slowest_ban),
    ("fleet", "bans on three hosts, through three members of etcd", fleet::fleet),
    ("idle", "the idle daemon's memory and CPU", loading::idle),
    ("drop", "drop rate and CPU use on veth", dropping::drop_rate),
    ("forwarding", "forwarding on veth, against routing and a bridge", redirecting::forwarding),
    ("cpumap", "steering on veth, against RPS", redirecting::cpumap),
    ("cookies", "a SYN flood, against the kernel's cookies and synproxy", cookies::syn_flood),
    ("service", "a TCP service during a flood", dropping::service),
    ("guard", "the guard against captured and generated floods", guarding::floods),
    ("behind", "the same for servers behind a router or a bridge", networks::floods),
    ("victims", "the guard with many customers and many victims", networks::victims),
    ("rushes", "the guard and real traffic above its threshold", guarding::rushes),
    ("sampling", "what sampling costs the daemon", guarding::sampling),
];

/// Measures xdpd against its peers, in namespaces that are made for it.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// What to measure; everything if left out
    #[arg(value_parser = names())]
    experiments: Vec<String>,
    /// Also put the figures and plots into docs/performance.md
    #[arg(long, conflicts_with = "experiments")]
    publish: bool,
}

fn names() -> PossibleValuesParser {
    EXPERIMENTS.iter().map(|&(name, about, _)| PossibleValue::new(name).help(about)).into()
}

fn main() -> ExitCode {
    let options = Options::parse();
    let is_chosen = |name: &str| {
        options.experiments.is_empty() || options.experiments.iter().any(|chosen| chosen == name)
    };
    if thread::available_parallelism().is_ok_and(|cpus| cpus.get() < 2) {
        eprintln!("The benchmarks need CPUs 0 and 1.");
        return ExitCode::FAILURE;
    }
    let mut report = Report::default();
    output::describe_machine(&mut report);
    for &(name, about, experiment) in EXPERIMENTS.iter().filter(|(name, ..)| is_chosen(name)) {
        let start = Instant::now();
        report.attempt(name, experiment);
        // A run that is interrupted keeps what it has measured.
        output::save(&report);
        eprintln!("{name}: {about} ({:.1} s)", start.elapsed().as_secs_f64());
    }
    print!("\n{}", output::markdown(&report));
    println!("Written to {}", output::save(&report).display());
    if options.publish {
        output::publish(&report);
    }
    if report.failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("These failed, and their figures are missing: {}", report.failed.join("; "));
    ExitCode::FAILURE
}
