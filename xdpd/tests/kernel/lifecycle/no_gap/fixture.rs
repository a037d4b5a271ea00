//! A daemon under continuous traffic, and two policies to switch between.

use std::fs;

use xdpd_lab::{Daemon, Lab, Metrics, Peer};

use super::resources::Resources;
use super::traffic::{BANNED, LISTED, Traffic};

/// Both policies give the traffic the same verdicts, but with different rules, sets and defaults.
/// One policy's programs with the other's tables would drop the allowed source, or pass a blocked
/// one.
const POLICIES: [&str; 2] = [
    r#"
    interfaces.eth1.default = "drop"
    sets.bad.files = ["bad.txt"]
    pools.first = { cpus = "0", queue_size = 8192 }
    forwards.out.devices = ["eth2"]
    rules = [
        { name = "listed", src = "@bad", action = "drop" },
        { name = "relayed", proto = "udp", dport = 10, action = "forward:out" },
        { name = "wanted", src = "198.18.1.0/24", action = "cpu:first" },
    ]"#,
    r#"
    interfaces.eth1.default = "cpu:second"
    sets.another.entries = ["198.18.1.2"]
    sets.bad.files = ["bad.txt"]
    pools.second = { cpus = "1", queue_size = 16384 }
    forwards.away.devices = ["eth2"]
    rules = [
        { name = "relayed", proto = "udp", dport = 10, action = "forward:away" },
        { name = "wanted", src = "@another", proto = "tcp", action = "drop" },
        { name = "listed", src = "@bad", action = "drop" },
    ]"#,
];

pub struct DaemonUnderTraffic {
    pub daemon: Daemon,
    pub traffic: Traffic,
    resources: Resources,
    counters: Metrics,
    _peers: [Peer; 2],
}

/// Writes one of the two policies, and a list file that differs for each `number`. The config
/// includes any `more-*.toml` that the test adds.
pub fn write_policy(daemon: &Daemon, number: u32) {
    let filler = (0..500).map(|host| format!("2001:db8:{number:x}::{host:x}\n"));
    fs::write(daemon.path("bad.txt"), format!("{LISTED}\n{}", filler.collect::<String>())).unwrap();
    daemon.configure(&format!("include = ['more-*.toml']{}", POLICIES[number as usize % 2]));
}

impl DaemonUnderTraffic {
    pub fn start(lab: &Lab) -> Self {
        Self::start_with(lab, Daemon::new(lab, ""))
    }

    pub fn start_with(lab: &Lab, mut daemon: Daemon) -> Self {
        let peers = [lab.peer(1), lab.peer(2)];
        write_policy(&daemon, 0);
        daemon.resume();
        daemon.ctl(&format!("block {BANNED}"));
        let (resources, counters) = (Resources::when_settled(&daemon), daemon.metrics());
        Self { traffic: Traffic::start(&peers[0]), daemon, resources, counters, _peers: peers }
    }

    /// Checks that no counter has decreased since the last call.
    #[track_caller]
    pub fn check_counters(&mut self) {
        let now = self.daemon.metrics();
        // The count of attacks is kept in the daemon, and so starts from zero at each restart.
        let is_lasting = |name: &str| name.contains("_total") && !name.contains("guard_attacks");
        for (series, before) in self.counters.0.iter().filter(|(name, _)| is_lasting(name)) {
            let value = now.0.get(series).copied();
            assert!(value.unwrap_or(0) >= *before, "{series}: {before}, {value:?}");
        }
        self.counters = now;
    }

    /// Ends the traffic, and checks that the daemon has leaked no resources.
    pub fn finish(&mut self) {
        self.end_traffic();
        self.resources.assert_no_leak_in(&self.daemon);
    }

    /// Ends the traffic, and checks that every packet got the right verdict and was counted.
    pub fn end_traffic(&mut self) {
        self.check_counters();
        let (rounds, daemon) = (self.traffic.finish(), &self.daemon);
        println!("{} packets", 4 * rounds);
        daemon.expect("packets_total interface=eth1", 4 * rounds);
        daemon.expect("packets_total action=redirect", 2 * rounds);
        daemon.expect("dropped_packets_total reason=block", rounds);
        daemon.expect("rule_packets_total rule=listed", rounds);
        daemon.expect("cpumap_enqueued_packets_total", rounds);
        daemon.expect("cpumap_processed_packets_total", rounds);
        daemon.expect("devmap_sent_packets_total egress=eth2", rounds);
        assert_eq!(daemon.metrics().ledger_difference(), 0);
        assert_eq!(daemon.json("stats")["ledger"]["balanced"], true);
    }
}
