//! The memory that a large config takes, under a limit that `prlimit` sets.

use std::net::Ipv4Addr;
use std::process::Command;

use xdpd_lab::{Daemon, Lab, Ran, binary};

const CONFIG_BYTES: usize = 15_000_000;

/// Runs `xdpd --check` on a config of 15 MB that repeats `item`, with a memory limit of 20 times
/// that size.
fn check(daemon: &Daemon, start: &str, item: impl Fn(Ipv4Addr) -> String, end: &str) -> Ran {
    let mut config = start.to_owned();
    let mut addresses = (0x0A00_0000..).step_by(2).map(Ipv4Addr::from_bits);
    while config.len() < CONFIG_BYTES {
        config.extend(addresses.next().map(&item));
    }
    daemon.configure(&(config + end));
    let mut command = Command::new("prlimit");
    command.arg(format!("--data={}", 20 * CONFIG_BYTES)).arg(binary("xdpd"));
    Ran::of(command.args(["--check", "--config"]).arg(daemon.path("xdpd.toml")))
}

#[needs(host_tools)]
#[test]
fn a_large_config_loads_or_is_refused_within_20_times_its_size() {
    let lab = Lab::enter();
    let daemon = Daemon::new(&lab, "");
    check(&daemon, "sets.a.entries = [", |address| format!("'{address}',"), "]").ok();
    let expiring = |address| {
        format!("[[sets.a.entries]]\nprefix = '{address}'\nexpires_at = 2999-01-01T00:00:00Z\n")
    };
    check(&daemon, "", expiring, "").ok();
    let rule = "[[rules]]\nname = 'a'\naction = 'drop'\ndport = [";
    check(&daemon, rule, |_| "1,".repeat(100), "]").ends(1, &["`files`"]);
}
