//! A change made with `--confirm` is undone unless it is confirmed.

use std::thread::sleep;
use std::time::Duration;

use xdpd_lab::{Daemon, Lab, eventually};

use crate::support::probe::{drops, is_member, problems, program_id};

const OPEN: &str = "[interfaces.eth1]";
const LOCKOUT: &str = "interfaces.eth1.default = 'drop'";
const OPERATOR: &str = "192.0.2.1";

fn is_pending(daemon: &Daemon) -> bool {
    !daemon.json("status")["confirm_by"].is_null()
}

#[test]
fn every_kind_of_change_can_be_rolled_back() {
    let lab = Lab::enter();
    let _peers = (lab.peer(1), lab.peer(2));
    let daemon = Daemon::start(&lab, OPEN);
    daemon.ctl("block 10.0.0.1");
    lab.write("list.txt", OPERATOR);
    daemon.configure(LOCKOUT);
    let before = daemon.ctl("export").stdout;
    for line in [
        "attach eth2",
        "attach eth1 --default drop",
        "detach eth1",
        "block 192.0.2.0/24",
        "unblock 10.0.0.1",
        "set load block list.txt",
        "rule add all --action drop",
        "pool set workers --cpus 0",
        "forward set out --devices eth2",
        "reset",
        "reload",
    ] {
        assert!(daemon.json(&format!("{line} --confirm 1h"))["confirm_by"].is_string(), "{line}");
        assert_ne!(daemon.ctl("export").stdout, before, "{line}");
        daemon.ctl("rollback");
        assert_eq!(daemon.ctl("export").stdout, before, "{line}");
        assert!(drops("eth1", "10.0.0.1") && !drops("eth1", OPERATOR), "{line}");
        assert_eq!(program_id("eth2"), None);
    }
}

#[needs(little_cpu)]
#[test]
fn silence_undoes_a_change_even_across_a_restart() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, "");
    let crash = |daemon: &mut Daemon| {
        daemon.kill();
        daemon.resume();
    };
    let outage = |daemon: &mut Daemon| {
        daemon.kill();
        sleep(Duration::from_secs(2));
        daemon.resume();
        assert_eq!(program_id("eth1"), None);
    };
    for meanwhile in [|_: &mut Daemon| {}, crash, outage] {
        daemon.ctl("attach eth1 --default drop --confirm 2s");
        meanwhile(&mut daemon);
        eventually("the attach is undone", || !is_pending(&daemon));
        assert_eq!(program_id("eth1"), None);
        daemon.try_ctl("confirm").ends(1, &["too late"]);
    }
}

#[needs(little_cpu)]
#[test]
fn a_wait_that_lapsed_does_not_spoil_the_next() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, "");
    for line in ["block 10.0.0.2", "unblock 10.0.0.2", "rule add all --action drop"] {
        daemon.ctl("block 10.0.0.1 --confirm 1s");
        eventually("the ban is undone", || !is_pending(&daemon));
        daemon.ctl("set add other 10.0.0.9");
        daemon.try_ctl("confirm").ends(1, &["too late"]);
        daemon.ctl(&format!("{line} --confirm 1h"));
        assert_eq!(daemon.json("confirm")["changed"], true, "{line}");
        assert_eq!(is_member(&daemon, "block", "10.0.0.2"), line.starts_with("block"));
    }
}

#[test]
fn a_confirmed_change_stays() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, OPEN);
    daemon.configure(LOCKOUT);
    let deadline = daemon.json("reload --confirm 1h")["confirm_by"].clone();
    daemon.reboot();
    assert_eq!(daemon.json("status")["confirm_by"], deadline);
    assert!(drops("eth1", OPERATOR));

    assert_eq!(daemon.json("confirm")["changed"], true);
    daemon.reboot();
    assert!(!is_pending(&daemon));
    assert_eq!(daemon.json("rollback")["changed"], false);
    assert!(drops("eth1", OPERATOR));
    assert_eq!(problems(&daemon), "");
}

#[test]
fn only_bans_go_through_meanwhile_and_they_outlast_the_rollback() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, OPEN);
    daemon.ctl("block 10.0.0.1");
    daemon.ctl(&format!("rule add risky --src {OPERATOR} --action drop --confirm 1h"));
    daemon.ctl("block 10.0.0.2");
    daemon.configure(LOCKOUT);
    for line in [
        "unblock 10.0.0.1",
        "set add other 10.0.0.9",
        "block 10.0.0.9 --confirm 1h",
        "rule del risky",
        "detach eth1",
        "reload",
        "reset",
    ] {
        daemon.try_ctl(line).ends(1, &["waiting for confirmation"]);
    }
    daemon.configure(OPEN);
    daemon.reboot();
    daemon.ctl("block 10.0.0.3 --ttl 1h");
    daemon.ctl("rollback");
    for restart in [|_: &mut Daemon| {}, Daemon::reboot] {
        restart(&mut daemon);
        assert!(["10.0.0.1", "10.0.0.2", "10.0.0.3"].iter().all(|ban| drops("eth1", ban)));
        assert!(!drops("eth1", OPERATOR) && !drops("eth1", "10.0.0.9"));
    }
}

#[test]
fn a_ban_that_the_pending_change_also_made_outlasts_the_rollback() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, "");
    lab.write("list.txt", "10.0.0.1\n10.0.0.2\n");
    daemon.ctl("set load block list.txt --confirm 1h");
    daemon.ctl("block 10.0.0.1");
    daemon.ctl("rollback");
    assert!(is_member(&daemon, "block", "10.0.0.1"));
    assert!(!is_member(&daemon, "block", "10.0.0.2"));
}

#[test]
fn a_file_that_was_rolled_back_waits_until_it_is_edited_or_confirmed() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, OPEN);
    daemon.configure(LOCKOUT);
    daemon.ctl("reload --confirm 1s");
    eventually("the reload is undone", || !is_pending(&daemon));
    for restart in [|_: &mut Daemon| {}, Daemon::reboot] {
        restart(&mut daemon);
        assert!(problems(&daemon).contains("rolled back"));
        daemon.try_ctl("reload").ends(1, &["rolled back"]);
        assert!(!drops("eth1", OPERATOR));
    }

    daemon.ctl("reload --confirm 1h");
    daemon.ctl("confirm");
    daemon.reboot();
    assert!(drops("eth1", OPERATOR));
    assert_eq!(problems(&daemon), "");

    daemon.configure(OPEN);
    daemon.ctl("reload --confirm 1h");
    daemon.ctl("rollback");
    daemon.reload(&format!("{OPEN}\nmalformed = 'pass'"));
    assert!(!drops("eth1", OPERATOR));
    assert_eq!(problems(&daemon), "");
}

#[test]
fn a_list_that_was_rolled_back_waits_too() {
    let lab = Lab::enter();
    lab.write("bad.txt", "10.0.0.1");
    let mut daemon = Daemon::start(&lab, "sets.block.files = ['bad.txt']");
    lab.write("bad.txt", OPERATOR);
    daemon.ctl("reload --set block --confirm 1h");
    daemon.ctl("rollback");
    daemon.try_ctl("reload --set block").ends(1, &["rolled back"]);
    daemon.reboot();
    assert!(!is_member(&daemon, "block", OPERATOR));

    lab.write("bad.txt", "10.0.0.2");
    daemon.ctl("reload");
    assert!(is_member(&daemon, "block", "10.0.0.2"));
}
