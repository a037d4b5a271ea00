//! Runs a host with the guard and with clients, and measures one flood against it.

use std::fs;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::addresses;
use super::behind::Forwarding;
use super::clients::{Clients, Errand, Tally};
use super::floods::{FIXED_SOURCE_MAC, FLOOD_DSCP, FORGER_MAC, Flood};
use super::sender::{self, Wave};
use super::services::Services;
use crate::daemon::Daemon;
use crate::network::{Lab, Namespace, Peer, mac_text};
use crate::os::shell::run;
use crate::scale::scaled;

const SLICE: Duration = Duration::from_millis(100);
/// A flood counts as stopped once at most this fraction of it reaches the stack.
const MAX_LEAK: f64 = 0.05;

pub struct Victim {
    pub clients: Clients,
    pub services: Services,
    pub daemon: Daemon,
    pub peer: Peer,
    /// Where the services run: in the lab itself, or on a host behind it.
    pub server: Namespace,
    pub lab: Lab,
    /// The rate of floods, in packets a second.
    pub rate: u64,
    sent: AtomicU64,
}

#[derive(Debug)]
pub struct Outcome {
    /// The time from the flood's start until it was stopped. `None` if it never was.
    pub delay: Option<Duration>,
    /// The percentage of the flood that did not reach the stack, measured after the delay.
    pub stopped: f64,
    /// From when the flood was stopped, or from its start if it never was, until it ended.
    pub period: Range<Instant>,
    /// The clients' requests in that period.
    pub errands: Tally,
    pub rules: usize,
}

impl Victim {
    /// Enters a new lab. `guard` is the text of the config's `[guard]` section. More sections may
    /// follow.
    pub fn start(guard: &str) -> Self {
        Self::start_in(Lab::enter(), guard)
    }

    /// Like [`Self::start`], in a lab that the caller has prepared.
    pub fn start_in(lab: Lab, guard: &str) -> Self {
        Self::start_with(lab, None, guard)
    }

    /// Like [`Self::start`], with the services on a host behind the lab.
    pub fn behind(forwarding: Forwarding, guard: &str) -> Self {
        Self::start_with(Lab::enter(), Some(forwarding), guard)
    }

    fn start_with(lab: Lab, forwarding: Option<Forwarding>, guard: &str) -> Self {
        let peer = lab.peer(0);
        peer.enable_ipv6();
        run(&format!("ip route add default via {}", peer.address(2)));
        run(&format!("ip route add default via {}", peer.address6(2)));
        // A veth's ring holds 10 ms of a flood, and overflows when its receiver waits for a CPU.
        // With a qdisc, a recent kernel queues those frames and does not lose them.
        run("tc qdisc add dev eth0 root pfifo limit 10000");
        peer.namespace.run("tc qdisc add dev wire root pfifo limit 10000");
        addresses::give_to(&peer, &lab);
        let (server, interfaces) = match forwarding {
            Some(forwarding) => forwarding.connect(&lab, &peer),
            None => (Namespace::current(), "[interfaces.eth0]\n".into()),
        };
        let macs =
            format!("ether saddr {{ {}, {} }}", mac_text(FORGER_MAC), mac_text(FIXED_SOURCE_MAC));
        let dscp = ["ip", "ip6"].map(|family| format!("{family} dscp {FLOOD_DSCP}")).to_vec();
        let rules = if forwarding.is_some() { dscp } else { vec![macs] };
        let rules: String = rules.iter().map(|test| format!("{test} counter; ")).collect();
        // This counter runs before anything reassembles fragments.
        let counter = format!(
            "table inet lab {{ chain first {{ type filter hook prerouting priority -500; {rules}}}; }}"
        );
        server.inside(|| lab.load_nftables(&counter));
        let daemon = Daemon::start(&lab, &format!("{interfaces}[guard]\n{guard}"));
        let (services, clients) = server.inside(|| {
            (Services::start(&peer), Clients::start(&peer, &Errand::ALL, Duration::from_millis(10)))
        });
        Self {
            clients,
            services,
            daemon,
            peer,
            server,
            lab,
            rate: scaled(100_000, 2000),
            sent: 0.into(),
        }
    }

    /// From now on, the server sends no resets and no ICMP errors.
    pub fn drop_in_silence(&self) {
        let firewall = "table inet silence { chain out { type filter hook output priority 0; tcp flags rst drop; \
             icmp type destination-unreachable drop; icmpv6 type { destination-unreachable, parameter-problem } drop; }; }";
        self.server.inside(|| self.lab.load_nftables(firewall));
    }

    /// The server stands for many, so lift the limit on the ICMP errors that one host sends.
    pub fn refuse_without_limit(&self) {
        self.server.inside(|| fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0")).unwrap();
    }

    /// From now on, the server's answers go straight to the peer, on a link of their own.
    pub fn answer_another_way(&self) {
        self.server.run(&format!(
            "ip link add back up type veth peer name back netns {}",
            self.peer.namespace.path()
        ));
        let configure = |host: u8| {
            fs::write("/proc/sys/net/ipv6/conf/back/disable_ipv6", "0").unwrap();
            run("ip link set back up");
            run(&format!("ip address add 198.18.9.{host}/24 dev back"));
            run(&format!("ip address add 2001:db8:9::{host}/64 dev back"));
        };
        self.peer.namespace.inside(|| configure(2));
        self.server.inside(|| {
            configure(1);
            run(&format!("ip route replace default via 198.18.9.2 src {}", self.peer.address(1)));
            run(&format!(
                "ip route replace default via 2001:db8:9::2 src {}",
                self.peer.address6(1)
            ));
        });
    }

    /// Returns what `guard status` says about the interface.
    pub fn guard(&self) -> Value {
        self.daemon.json("guard status")["interfaces"][0].take()
    }

    /// Returns the attacks in `guard log`.
    pub fn attacks(&self) -> Vec<Value> {
        self.daemon.json("guard log")["attacks"].as_array().unwrap().clone()
    }

    /// Returns `guard status` and `guard log` as an operator sees them.
    pub fn account(&self) -> String {
        let show = |line| format!("$ xdpctl {line}\n{}", self.daemon.try_ctl(line).stdout);
        ["guard status", "guard log"].map(show).join("\n")
    }

    /// Sends a flood for as long as `work` takes.
    pub fn during<T>(&self, flood: &Flood, work: impl FnOnce() -> T) -> T {
        self.during_waves(&[flood.at(self.rate)], work)
    }

    /// Sends the waves in turn, over and over, for as long as `work` takes.
    pub fn during_waves<T>(&self, waves: &[Wave], work: impl FnOnce() -> T) -> T {
        self.send_while(waves, &self.sent, work)
    }

    /// Sends traffic that is no part of a flood for as long as `work` takes.
    pub fn beside<T>(&self, traffic: Wave, work: impl FnOnce() -> T) -> T {
        self.send_while(&[traffic], &AtomicU64::new(0), work)
    }

    fn send_while<T>(&self, waves: &[Wave], sent: &AtomicU64, work: impl FnOnce() -> T) -> T {
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let (is_over, wire) = (&AtomicBool::new(false), self.peer.wire());
        thread::scope(|scope| {
            scope.spawn(move || sender::send(&wire, waves, sent, is_over));
            let _even_after_a_panic = StopOnDrop(is_over);
            work()
        })
    }

    /// Returns how many packets of all floods so far have reached the stack, as nftables counts
    /// them, and how many were sent.
    pub fn flood_counts(&self) -> (u64, u64) {
        let listing = self.server.run("nft list chain inet lab first");
        let counts = listing.split("counter packets ").skip(1);
        let count = |rest: &str| rest.split_once(' ').unwrap().0.parse::<u64>().unwrap();
        (counts.map(count).sum(), self.sent.load(SeqCst))
    }

    /// Returns the fraction of the flood that reaches the stack during `time`.
    pub fn residue(&self, time: Duration) -> f64 {
        let (before, (), after) = (self.flood_counts(), sleep(time), self.flood_counts());
        (after.0 - before.0) as f64 / (after.1 - before.1) as f64
    }

    /// Waits until the flood has been stopped for three slices in a row, and returns when the first
    /// began. Returns `None` after `timeout`.
    pub fn until_stopped(&self, timeout: Duration) -> Option<Instant> {
        let (start, mut quiet) = (Instant::now(), Vec::new());
        while quiet.len() < 3 && start.elapsed() < timeout {
            let began = Instant::now();
            if self.residue(SLICE) <= MAX_LEAK { quiet.push(began) } else { quiet.clear() }
        }
        quiet.first().copied().filter(|_| quiet.len() == 3)
    }

    /// Sends a flood until the guard stops it or `timeout` passes, and then for `time` more.
    pub fn attack(&mut self, flood: &Flood, timeout: Duration, time: Duration) -> Outcome {
        let start = Instant::now();
        let (stopped_at, since, residue) = self.during(flood, || {
            let stopped_at = self.until_stopped(timeout);
            (stopped_at, stopped_at.unwrap_or(start), self.residue(time))
        });
        let period = since..Instant::now();
        let rules = self.guard()["rules"].as_u64().unwrap() as usize;
        self.clients.stop();
        let (delay, stopped) = (stopped_at.map(|stopped| stopped - start), 100.0 * (1.0 - residue));
        Outcome { delay, stopped, period, errands: self.clients.tally(since), rules }
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.account());
        }
    }
}
