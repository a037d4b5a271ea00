//! Runs a host with the guard and with clients, and measures one flood against it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::clients::{Clients, Errand, Services, Tally};
use super::floods::{FLOOD_MAC, Flood};
use crate::daemon::Daemon;
use crate::network::{Lab, Peer, mac_text};
use crate::os::shell::{eventually, run};
use crate::scale::scaled;

const BURST: usize = 32;
const SLICE: Duration = Duration::from_millis(100);
/// A flood counts as stopped once at most this fraction of it reaches the stack.
const MAX_LEAK: f64 = 0.05;
/// Every flood ends after this time, even if its test hangs.
const MAX_FLOOD: Duration = Duration::from_secs(600);

pub struct Victim {
    pub clients: Clients,
    _services: Services,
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
    /// The clients' requests since the flood was stopped, or since it began if it never was.
    pub errands: Tally,
    pub rules: usize,
}

impl Victim {
    /// Enters a new lab. `guard` is the text of the config's `[guard]` section. More sections may
    /// follow.
    pub fn start(guard: &str) -> Self {
        let lab = Lab::enter();
        let peer = lab.peer(0);
        peer.enable_ipv6();
        run(&format!("ip route add default via {}", peer.address(2)));
        run(&format!("ip route add default via {}", peer.address6(2)));
        // This counter runs before anything reassembles fragments.
        let counter = format!(
            "table inet lab {{ counter flood {{}}; chain first {{ type filter hook prerouting priority -500; \
             ether saddr {} counter name flood; }}; }}",
            mac_text(FLOOD_MAC)
        );
        lab.load_nftables(&counter);
        let daemon = Daemon::start(&lab, &format!("[interfaces.eth0]\n[guard]\n{guard}"));
        let _services = Services::start(&peer);
        let clients = Clients::start(&peer, &Errand::ALL, Duration::from_millis(5));
        Self { clients, _services, daemon, peer, lab, rate: scaled(100_000, 2000), sent: 0.into() }
    }

    /// Waits until the guard has seen some calm traffic.
    pub fn learn(&self) {
        eventually("the guard knows calm traffic", || {
            self.guard()["calm_samples"].as_u64() > Some(450)
        });
    }

    /// Returns what `guard status` says about the interface.
    pub fn guard(&self) -> Value {
        self.daemon.json("guard status")["interfaces"][0].take()
    }

    /// Sends a flood for as long as `work` takes.
    pub fn during<T>(&self, Flood(frames): &Flood, work: impl FnOnce() -> T) -> T {
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let (is_over, wire, sent, rate) =
            (&AtomicBool::new(false), self.peer.wire(), &self.sent, self.rate);
        let send = move || {
            let (start, mut frames, mut due) =
                (Instant::now(), frames.iter().cycle(), Instant::now());
            while !is_over.load(SeqCst) && start.elapsed() < MAX_FLOOD {
                wire.send(frames.by_ref().take(BURST));
                sent.fetch_add(BURST as u64, SeqCst);
                due = due.max(Instant::now() - SLICE / 10)
                    + Duration::from_secs_f64(BURST as f64 / rate as f64);
                sleep(due.saturating_duration_since(Instant::now()));
            }
        };
        thread::scope(|scope| {
            scope.spawn(send);
            let _even_after_a_panic = StopOnDrop(is_over);
            work()
        })
    }

    /// Returns the fraction of the flood that reaches the stack during `time`, as nftables counts
    /// it.
    pub fn residue(&self, time: Duration) -> f64 {
        let read = || {
            let listing: Value =
                serde_json::from_str(&run("nft -j list counter inet lab flood")).unwrap();
            (listing["nftables"][1]["counter"]["packets"].as_u64().unwrap(), self.sent.load(SeqCst))
        };
        let (before, (), after) = (read(), sleep(time), read());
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
    pub fn attack(mut self, flood: &Flood, timeout: Duration, time: Duration) -> Outcome {
        let start = Instant::now();
        let (stopped_at, since, residue) = self.during(flood, || {
            let stopped_at = self.until_stopped(timeout);
            (stopped_at, stopped_at.unwrap_or(start), self.residue(time))
        });
        let rules = self.guard()["rules"].as_u64().unwrap() as usize;
        self.clients.stop();
        let (delay, stopped) = (stopped_at.map(|stopped| stopped - start), 100.0 * (1.0 - residue));
        Outcome { delay, stopped, errands: self.clients.tally(since), rules }
    }
}
