//! Sets up nftables in the calling thread's namespace.

use std::io::Write;

use serde_json::Value;
use xdpd_lab::classbench::{ANY_PORT, Rule};
use xdpd_lab::run;

pub const DROP_UDP9: &str = "udp dport 9 counter name dropped drop";

/// Loads rules at the ingress hook, the earliest that nftables has.
pub fn ingress(device: &str, rules: &str) {
    load("netdev", &format!("ingress device {device}"), "0", rules);
}

/// Loads rules at the input hook, after the IP layer has accepted the packet.
pub fn input(rules: &str) {
    load("ip", "input", "0", rules);
}

/// Makes netfilter answer the SYNs for port 80, configured as in its manual.
pub fn synproxy() {
    std::fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_loose", "0").unwrap();
    load("ip", "prerouting", "raw", "tcp dport 80 tcp flags syn notrack");
    let proxy = "synproxy mss 1460 wscale 7 timestamp sack-perm";
    load(
        "inet",
        "input",
        "0",
        &format!("tcp dport 80 ct state invalid,untracked {proxy}\nct state invalid drop"),
    );
}

fn load(family: &str, hook: &str, priority: &str, rules: &str) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let chain =
        format!("chain filter {{\ntype filter hook {hook} priority {priority}\n{rules}\n}}");
    writeln!(file, "table {family} bench {{\ncounter dropped {{\n}}\n{chain}\n}}").unwrap();
    run(&format!("nft -f {}", file.path().display()));
}

pub fn dropped() -> u64 {
    let listing: Value = serde_json::from_str(&run("nft -j list counters")).unwrap();
    let items = listing["nftables"].as_array().unwrap();
    items.iter().filter_map(|item| item["counter"]["packets"].as_u64()).sum()
}

/// Translates ClassBench rules into nftables rules that count and drop.
pub fn classbench(rules: &[Rule]) -> String {
    let line = |rule: &Rule| {
        let mut line = String::new();
        for (key, (address, length)) in [("saddr", rule.src), ("daddr", rule.dst)] {
            if length > 0 {
                line += &format!("ip {key} {address}/{length} ");
            }
        }
        if let Some(proto) = rule.proto {
            line += &format!("ip protocol {proto} ");
        }
        for (key, ports) in [("sport", &rule.sport), ("dport", &rule.dport)] {
            match (ports.start(), ports.end()) {
                _ if *ports == ANY_PORT => {}
                (first, last) if first == last => line += &format!("th {key} {first} "),
                (first, last) => line += &format!("th {key} {first}-{last} "),
            }
        }
        if let (set, clear) = rule.flags
            && set | clear != 0
        {
            line += &format!("tcp flags & {} == {set} ", set | clear);
        }
        line + "counter name dropped drop\n"
    };
    rules.iter().map(line).collect()
}
