//! Runs a host with the guard and with clients, and measures one flood against it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::addresses;
use super::clients::{Clients, Errand, Tally};
use super::floods::{FIXED_SOURCE_MAC, FORGER_MAC, Flood};
use super::sender::{self, Wave};
use super::services::Services;
use crate::daemon::Daemon;
use crate::network::{Lab, Peer, mac_text};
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
        let peer = lab.peer(0);
        peer.enable_ipv6();
        run(&format!("ip route add default via {}", peer.address(2)));
        run(&format!("ip route add default via {}", peer.address6(2)));
        // A veth's ring holds 10 ms of a flood, and overflows when its receiver waits for a CPU.
        // With a qdisc, a recent kernel queues those frames and does not lose them.
        run("tc qdisc add dev eth0 root pfifo limit 10000");
        peer.namespace.run("tc qdisc add dev wire root pfifo limit 10000");
        addresses::give_to(&peer, &lab);
        // This counter runs before anything reassembles fragments.
        let counter = format!(
            "table inet lab {{ counter flood {{}}; chain first {{ type filter hook prerouting priority -500; \
             ether saddr {{ {}, {} }} counter name flood; }}; }}",
            mac_text(FORGER_MAC),
            mac_text(FIXED_SOURCE_MAC)
        );
        lab.load_nftables(&counter);
        let daemon = Daemon::start(&lab, &format!("[interfaces.eth0]\n[guard]\n{guard}"));
        let services = Services::start(&peer);
        let clients = Clients::start(&peer, &Errand::ALL, Duration::from_millis(10));
        Self { clients, services, daemon, peer, lab, rate: scaled(100_000, 2000), sent: 0.into() }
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
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let (is_over, wire, sent) = (&AtomicBool::new(false), self.peer.wire(), &self.sent);
        thread::scope(|scope| {
            scope.spawn(move || sender::send(&wire, waves, sent, is_over));
            let _even_after_a_panic = StopOnDrop(is_over);
            work()
        })
    }

    /// Returns how many packets of all floods so far have reached the stack, as nftables counts
    /// them, and how many were sent.
    pub fn flood_counts(&self) -> (u64, u64) {
        let listing: Value =
            serde_json::from_str(&run("nft -j list counter inet lab flood")).unwrap();
        (listing["nftables"][1]["counter"]["packets"].as_u64().unwrap(), self.sent.load(SeqCst))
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
