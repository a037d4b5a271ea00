//! Steps of the wall clock, made with libfaketime so that only the daemon sees them.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use xdpd_lab::{Daemon, Lab, binary, eventually};

use crate::support::probe::is_member;

fn start(lab: &Lab) -> Daemon {
    let architecture = std::env::consts::ARCH;
    let library =
        format!("debian/libfaketime/usr/lib/{architecture}-linux-gnu/faketime/libfaketimeMT.so.1");
    let mut daemon = Daemon::new(lab, "");
    let environment = [
        "env".into(),
        format!("LD_PRELOAD={}", binary(&library).display()),
        format!("FAKETIME_TIMESTAMP_FILE={}", daemon.path("clock").display()),
        "FAKETIME_NO_CACHE=1".into(),
        "FAKETIME_DONT_FAKE_MONOTONIC=1".into(),
        "FAKETIME_DISABLE_SHM=1".into(),
    ];
    daemon.launcher.splice(..0, environment.map(Into::into));
    step(&daemon, "+0h");
    daemon.resume();
    daemon
}

fn step(daemon: &Daemon, offset: &str) {
    fs::write(daemon.path("clock.new"), offset).unwrap();
    fs::rename(daemon.path("clock.new"), daemon.path("clock")).unwrap();
}

fn deadline(daemon: &Daemon) -> Option<String> {
    daemon.json("status")["confirm_by"].as_str().map(String::from)
}

#[needs(host_tools, little_cpu)]
#[test]
fn a_clock_that_steps_back_does_not_postpone_a_rollback() {
    let lab = Lab::enter();
    let mut daemon = start(&lab);
    daemon.ctl("block 10.0.0.1 --confirm 2s");
    step(&daemon, "-1h");
    eventually("the ban is undone", || !is_member(&daemon, "block", "10.0.0.1"));

    // As at a reboot with a dead clock battery.
    daemon.ctl("block 10.0.0.1 --confirm 2s");
    daemon.kill();
    step(&daemon, "-2h");
    daemon.resume();
    eventually("the ban is undone", || !is_member(&daemon, "block", "10.0.0.1"));
}

#[needs(host_tools, little_cpu)]
#[test]
fn a_clock_that_steps_forward_does_not_cut_the_wait_short() {
    let lab = Lab::enter();
    let mut daemon = start(&lab);
    daemon.ctl("block 10.0.0.1 --confirm 30m");
    let first = deadline(&daemon);
    step(&daemon, "+1h");
    eventually("the deadline has moved with the clock", || deadline(&daemon) != first);
    assert!(deadline(&daemon) > first);
    sleep(Duration::from_millis(200));
    daemon.reboot();
    assert_eq!(daemon.json("confirm")["changed"], true);
}
