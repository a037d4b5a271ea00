//! The guard, with real floods and real clients. The benchmarks measure its speed.
//!
//! Each test prints its figures. One that fails also prints `guard status` and `guard log`.

mod changes;
pub mod checks;
mod containers;
mod floods;
pub mod life;
mod overload;
mod restraint;
mod routers;
mod settings;
mod sources;
mod unseen;
mod vectors;

use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::Value;
use xdpd_lab::attack::{Crowd, CrowdPlan, Family, Flood, Victim, real_addresses};

use crate::support::testbed::TIMEOUT;

pub const REFLECTION: &str = "SSDP reflection at the service";
/// Long enough for the guard to search for a flood several times.
const SEARCH_TIME: Duration = Duration::from_millis(700);
pub const ENFORCE: &str = "mode = 'enforce'";
/// The packets a second of a flood or a rush. The default threshold is 20,000.
pub const RATE: u64 = 28_000;
const CLOSED_PORTS: Range<u16> = 10_000..30_000;
pub const SECOND: Duration = Duration::from_secs(1);

/// Starts a victim whose floods are slow enough not to overflow the veth's ring on a busy machine.
pub fn victim(guard: &str) -> Victim {
    let mut victim = Victim::start(&format!("threshold = '4000/s'\n{guard}"));
    victim.rate = 20_000;
    victim
}

/// Starts a victim with default settings.
fn enforcing() -> Victim {
    Victim::start(ENFORCE)
}

/// Keeps this test, and all that it starts, on one CPU. Call it first if the guard will answer the
/// flood. `XDP_TX` bypasses the qdisc, so the peer's ring would overflow and lose real clients'
/// cookies whenever the other CPU is late in emptying it.
pub fn stay_on_one_cpu() {
    xdpd_lab::pin_to_cpu(nix::sched::sched_getcpu().unwrap());
}

/// Starts a crowd, and waits until its regulars are known.
pub fn known_crowd(victim: &Victim, plan: CrowdPlan) -> Crowd {
    let crowd = plan.start(&victim.peer);
    crowd.wait_until_known();
    crowd
}

/// A flood of UDP at 20,000 ports on which nothing listens.
fn at_closed_ports() -> Flood {
    Flood::generated(Flood::closed_ports)
}

/// Valid requests to `port` from 4,000 real clients that have not been here before.
fn real_requests(port: u16) -> Flood {
    Flood::from_sources(&real_addresses(Family::V4, 4000), Flood::requests(port))
}

/// Waits until the running flood is stopped, and returns the time at which it stopped.
#[track_caller]
pub fn until_stopped(victim: &Victim, what: &str) -> Instant {
    victim.until_stopped(TIMEOUT).unwrap_or_else(|| panic!("{what} passes"))
}

#[track_caller]
pub fn stops(victim: &Victim, what: &str, flood: &Flood) -> Instant {
    victim.during(flood, || until_stopped(victim, what))
}

fn attacks(victim: &Victim) -> Vec<Value> {
    victim.attacks()
}
