//! The guard, with real floods and real clients. The benchmarks measure its speed.

mod floods;
mod life;
mod restraint;

use std::time::{Duration, Instant};

use serde_json::Value;
use xdpd_lab::attack::{Flood, Victim};

use crate::support::testbed::TIMEOUT;

pub const REFLECTION: &str = "SSDP reflection at the service";
/// Long enough for the guard to search for a flood several times.
const SEARCH_TIME: Duration = Duration::from_millis(700);

/// Starts a victim whose floods are slow enough not to overflow the veth's ring on a busy machine.
pub fn victim(guard: &str) -> Victim {
    let mut victim = Victim::start(&format!("threshold = '4000/s'\n{guard}"));
    victim.rate = 20_000;
    victim
}

fn learned(guard: &str) -> Victim {
    let victim = victim(guard);
    victim.learn();
    victim
}

/// Waits until the running flood is stopped, and returns the time at which it stopped.
#[track_caller]
pub fn until_stopped(victim: &Victim, what: &str) -> Instant {
    let stopped = victim.until_stopped(TIMEOUT);
    stopped
        .unwrap_or_else(|| panic!("{what} passes:\n{}", victim.daemon.ctl("guard status").stdout))
}

#[track_caller]
fn stops(victim: &Victim, what: &str, flood: &Flood) -> Instant {
    victim.during(flood, || until_stopped(victim, what))
}

#[track_caller]
fn check_clients(victim: &Victim, since: Instant) {
    let tally = victim.clients.tally(since);
    assert!(
        tally.done > 0 && tally.harm() <= 1.0,
        "{tally:?}\n{}",
        victim.daemon.ctl("guard log").stdout
    );
}

/// The `measure` of each of the guard's active rules.
fn measures(victim: &Victim) -> Vec<String> {
    let rules = victim.guard()["attack"]["rules"].as_array().cloned().unwrap_or_default();
    let held = rules.iter().filter(|rule| rule["active"] == true);
    held.map(|rule| rule["measure"].as_str().unwrap().into()).collect()
}

fn attacks(victim: &Victim) -> Vec<Value> {
    victim.daemon.json("guard log")["attacks"].as_array().unwrap().clone()
}
