//! Under continuous traffic, neither a reload nor a crash passes a blocked packet or loses an
//! allowed one.

pub mod fixture;
pub mod resources;
mod traffic;

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use xdpd_lab::{Daemon, Lab, scaled};

use crate::support::probe::{drops, problems, revision};
use fixture::{DaemonUnderTraffic, write_policy};

const SEED: u64 = 7;
const MAX_CHANGES: u32 = 60_000;

#[test]
fn reloads_leave_no_gap_and_leak_nothing() {
    let lab = Lab::enter();
    let mut fixture = DaemonUnderTraffic::start(&lab);
    for number in 1..=scaled(100, 6) {
        write_policy(&fixture.daemon, number);
        assert_eq!(fixture.daemon.json("reload")["changed"], true);
        fixture.check_counters();
    }
    fixture.finish();
}

/// Makes changes of every kind, and remembers those that the daemon acknowledged.
#[derive(Default)]
struct Operator {
    changes: u32,
    revision: u64,
    bans: Vec<String>,
    rules: Vec<String>,
}

impl Operator {
    fn ban(&mut self, daemon: &Daemon, address: String) {
        daemon.ctl(&format!("block {address}"));
        self.bans.push(address);
    }

    fn work_until_cut_off(&mut self, daemon: &Daemon) {
        while self.changes < MAX_CHANGES {
            self.changes += 1;
            let number = self.changes;
            let address = format!("10.0.{}.{}", number / 256, number % 256);
            let line = match number % 5 {
                0 => format!("rule add runtime-{number} --src {address} --action drop"),
                1 => "set load loaded bad.txt".into(),
                2 => {
                    write_policy(daemon, number);
                    "reload".into()
                }
                _ => format!("block {address}"),
            };
            let ran = daemon.try_ctl(&format!("-o json {line}"));
            if ran.status != 0 {
                ran.ends(3, &[]);
                return;
            }
            let result: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
            self.revision = result["revision"].as_u64().unwrap();
            match number % 5 {
                0 => self.rules.push(address),
                1 | 2 => {}
                _ => self.bans.push(address),
            }
        }
    }

    fn assert_remembered_by(&self, daemon: &Daemon) {
        assert!(revision(daemon) >= self.revision);
        for (listing, addresses) in [("set list block", &self.bans), ("rule list", &self.rules)] {
            let listed = daemon.ctl(&format!("-o json {listing}")).stdout;
            for address in addresses {
                assert!(listed.contains(&format!("\"{address}\"")), "{address} has vanished");
            }
        }
    }
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

#[test]
fn kills_at_random_moments_leave_no_gap_and_lose_no_change() {
    let lab = Lab::enter();
    let mut fixture = DaemonUnderTraffic::start(&lab);
    let (mut random, mut operator) = (fastrand::Rng::with_seed(SEED), Operator::default());
    // Delays are fractions of the measured reload and start times, so that kills can hit every step
    // on a machine of any speed.
    let mut start_time = Duration::ZERO;
    for kill in 0..scaled(20, 4) {
        let daemon = &fixture.daemon;
        // Ensure that each run of the daemon acknowledges at least one change, however slow the
        // machine.
        operator.ban(daemon, format!("10.1.0.{kill}"));
        write_policy(daemon, MAX_CHANGES + kill);
        let reload_time = time(|| drop(daemon.ctl("reload")));
        thread::scope(|scope| {
            scope.spawn(|| operator.work_until_cut_off(daemon));
            sleep(reload_time.mul_f64(4.0 * random.f64()));
            daemon.signal(Signal::SIGKILL);
        });
        fixture.daemon.kill();
        fixture.traffic.flow();
        if kill % 2 == 1 {
            // Kill it again, while it is taking over the pinned programs.
            fixture.daemon.launch();
            sleep(start_time.mul_f64(random.f64()));
            fixture.daemon.kill();
        }
        start_time = time(|| fixture.daemon.resume());
        operator.assert_remembered_by(&fixture.daemon);
        fixture.check_counters();
    }
    fixture.finish();
    assert_eq!(problems(&fixture.daemon), "");
    for address in operator.bans.iter().chain(&operator.rules) {
        assert!(drops("eth1", address), "{address} is not in force");
    }
    println!("{} changes", operator.changes);
}
