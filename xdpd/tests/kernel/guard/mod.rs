//! The guard, with real floods and real clients. How fast it is, is the benchmark's business.

mod floods;
mod life;
mod restraint;

use std::time::{Duration, Instant};

use serde_json::Value;
use xdpd_lab::attack::{Flood, Victim};

use crate::support::testbed::PATIENCE;

pub const REFLECTION: &str = "SSDP reflection at the service";
/// Long enough for several searches.
const WHILE: Duration = Duration::from_millis(700);

/// At a rate that leaves room in the veth's ring on a busy machine.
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

/// While a flood is being sent. Returns since when it is stopped.
#[track_caller]
pub fn until_stopped(victim: &Victim, what: &str) -> Instant {
    let stopped = victim.until_stopped(PATIENCE);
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

/// Of the rules that the guard holds.
fn measures(victim: &Victim) -> Vec<String> {
    let rules = victim.guard()["attack"]["rules"].as_array().cloned().unwrap_or_default();
    let held = rules.iter().filter(|it| it["active"] == true);
    held.map(|it| it["measure"].as_str().unwrap().into()).collect()
}

fn attacks(victim: &Victim) -> Vec<Value> {
    victim.daemon.json("guard log")["attacks"].as_array().unwrap().clone()
}
