//! A guarded host with its clients, and the measuring of one flood against it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::clients::{Clients, Errand, Services, Tally};
use super::floods::{FLOOD_MAC, Flood};
use crate::daemon::Daemon;
use crate::network::{Lab, Peer, mac_text};
use crate::scale::scaled;
use crate::shell::{eventually, run};

const BURST: usize = 32;
const SLICE: Duration = Duration::from_millis(100);
/// A flood counts as stopped once no more of it reaches the stack.
const RESIDUE: f64 = 0.05;
/// No flood lasts longer.
const MAX_FLOOD: Duration = Duration::from_secs(600);

pub struct Victim {
    pub clients: Clients,
    _services: Services,
    pub daemon: Daemon,
    pub peer: Peer,
    pub lab: Lab,
    /// In packets a second.
    pub rate: u64,
    sent: AtomicU64,
}

#[derive(Debug)]
pub struct Outcome {
    /// From the flood's start until it was stopped. `None` if it was not.
    pub delay: Option<Duration>,
    /// From then on: the percentage of the flood that did not reach the stack, and the clients' errands.
    pub stopped: f64,
    pub errands: Tally,
    pub rules: usize,
}

impl Victim {
    /// Enters a new lab. `guard` continues that section of the config, and may go on to others.
    pub fn start(guard: &str) -> Self {
        let lab = Lab::enter();
        let peer = lab.peer(0);
        peer.enable_ipv6();
        run(&format!("ip route add default via {}", peer.address(2)));
        run(&format!("ip route add default via {}", peer.address6(2)));
        // It counts before anything reassembles fragments.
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

    /// What `guard status` says of the interface.
    pub fn guard(&self) -> Value {
        self.daemon.json("guard status")["interfaces"][0].take()
    }

    /// Sends a flood for as long as `work` takes.
    pub fn during<T>(&self, Flood(frames): &Flood, work: impl FnOnce() -> T) -> T {
        struct Ending<'a>(&'a AtomicBool);
        impl Drop for Ending<'_> {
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
            let _even_after_a_panic = Ending(is_over);
            work()
        })
    }

    /// The share of the flood that reaches the stack over some time, by the kernel's own count.
    pub fn residue(&self, time: Duration) -> f64 {
        let read = || {
            let listing: Value =
                serde_json::from_str(&run("nft -j list counter inet lab flood")).unwrap();
            (listing["nftables"][1]["counter"]["packets"].as_u64().unwrap(), self.sent.load(SeqCst))
        };
        let (before, (), after) = (read(), sleep(time), read());
        (after.0 - before.0) as f64 / (after.1 - before.1) as f64
    }

    /// Waits for three slices of time in a row with the flood stopped. Returns when they began.
    pub fn until_stopped(&self, patience: Duration) -> Option<Instant> {
        let (start, mut quiet) = (Instant::now(), Vec::new());
        while quiet.len() < 3 && start.elapsed() < patience {
            let began = Instant::now();
            if self.residue(SLICE) <= RESIDUE { quiet.push(began) } else { quiet.clear() }
        }
        quiet.first().copied().filter(|_| quiet.len() == 3)
    }

    /// Floods until that is stopped or `patience` is over, and then for `time` more.
    pub fn attack(mut self, flood: &Flood, patience: Duration, time: Duration) -> Outcome {
        let start = Instant::now();
        let (stopped_at, since, residue) = self.during(flood, || {
            let stopped_at = self.until_stopped(patience);
            (stopped_at, stopped_at.unwrap_or(start), self.residue(time))
        });
        let rules = self.guard()["rules"].as_u64().unwrap() as usize;
        self.clients.stop();
        let (delay, stopped) = (stopped_at.map(|it| it - start), 100.0 * (1.0 - residue));
        Outcome { delay, stopped, errands: self.clients.tally(since), rules }
    }
}
