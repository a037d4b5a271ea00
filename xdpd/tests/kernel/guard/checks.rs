//! The guard's promises, as assertions.

use std::time::Duration;

use serde_json::Value;
use xdpd_lab::Daemon;
use xdpd_lab::attack::{Comparison, Turnout, Victim, Wave};

/// The default of `guard.threshold`, in packets a second.
const THRESHOLD: f64 = 20_000.0;
const RUSH_TIME: Duration = Duration::from_secs(2);

#[track_caller]
pub fn assert_at_least(what: &str, figure: f64, target: f64) {
    assert!(figure >= target, "{what}: {figure:.2}, and the target is {target}");
}

/// Checks that known clients get 99.9% at the first try, and new ones 99% within three.
#[track_caller]
pub fn assert_served(turnout: &Turnout) {
    if turnout.regulars.count > 0 {
        assert_at_least("% of regulars served at once", turnout.regulars.first_try(), 99.9);
    }
    assert_at_least("% of newcomers served", turnout.newcomers.three_tries(), 99.0);
}

/// Checks that even strangers get 99.9% at the first try.
#[track_caller]
pub fn assert_undisturbed(turnout: &Turnout) {
    assert_served(turnout);
    assert_at_least("% of newcomers served at once", turnout.newcomers.first_try(), 99.9);
}

/// Prints a comparison, and checks that the flood reached the stack once the guard was off.
#[track_caller]
pub fn print_and_check_control(comparison: &Comparison) {
    println!("{comparison}\n\nWhile the guard was on:\n{}", comparison.account);
    assert!(comparison.unguarded.stopped < 25.0, "something other than the guard stops the flood");
}

/// Checks that 99% of a flood was stopped on one of these kinds of evidence, and that the crowd was
/// served from the flood's start.
#[track_caller]
pub fn assert_stopped(comparison: &Comparison, evidence: &[&str]) {
    print_and_check_control(comparison);
    assert_at_least("% of the flood stopped", comparison.guarded.stopped, 99.0);
    assert_served(&comparison.onset);
    assert_served(&comparison.guarded.turnout);
    assert_evidence(&comparison.attacks, evidence);
}

/// Checks that an attack names one of these kinds of evidence.
#[track_caller]
pub fn assert_evidence(attacks: &[Value], expected: &[&str]) {
    let lists = attacks.iter().filter_map(|attack| attack["evidence"].as_array());
    let named: Vec<_> = lists.flatten().filter_map(Value::as_str).collect();
    assert!(expected.iter().any(|kind| named.contains(kind)), "{named:?} has none of {expected:?}");
}

/// Returns the `measure` of each rule that the attacks have had.
pub fn measures(attacks: &[Value]) -> Vec<&str> {
    let rules = attacks.iter().filter_map(|attack| attack["rules"].as_array()).flatten();
    rules.filter_map(|rule| rule["measure"].as_str()).collect()
}

/// Checks that the daemon has dropped nothing, and has logged no attack.
#[track_caller]
pub fn assert_no_attack(daemon: &Daemon) {
    let account = ["guard status", "guard log"].map(|line| daemon.ctl(line).stdout).concat();
    assert_eq!(daemon.metrics().sum("dropped_packets_total"), 0, "packets dropped\n{account}");
    assert_eq!(daemon.json("guard log")["attacks"], Value::Array(Vec::new()), "{account}");
}

/// Sends real traffic above the threshold, and checks that every packet reaches the stack, as it
/// would without the guard. Returns how many were sent.
#[track_caller]
pub fn assert_rush_passes(victim: &Victim, wave: Wave) -> u64 {
    let (_, before) = victim.flood_counts();
    victim.during_waves(&[wave], || std::thread::sleep(RUSH_TIME));
    let sent = assert_all_arrived(victim) - before;
    assert_at_least("packets a second", sent as f64 / RUSH_TIME.as_secs_f64(), THRESHOLD);
    sent
}

/// Checks that every generated packet so far has reached the stack, and that no attack is logged.
/// Returns their number.
#[track_caller]
pub fn assert_all_arrived(victim: &Victim) -> u64 {
    let (arrived, sent) = victim.flood_counts();
    println!("{arrived} of {sent} packets reached the stack");
    assert_eq!(arrived, sent);
    assert_no_attack(&victim.daemon);
    sent
}
