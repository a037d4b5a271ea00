//! This build takes over what a release stored and pinned.

use std::path::Path;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Program, eventually, scaled};

use super::{Build, incompatibility, upgrade};
use crate::lifecycle::no_gap::fixture::{DaemonUnderTraffic, write_policy};
use crate::lifecycle::no_gap::resources::{PINS, Resources};
use crate::support::probe::{drops, problems};

/// None of these affects the fixture's traffic, which arrives on eth1.
const SETUP_COMMANDS: [&str; 17] = [
    "attach eth3 --mode generic --promiscuous",
    "block 10.0.0.1 2001:db8:bad::/48",
    "block 10.0.0.2 --ttl 2h",
    "set load loaded loaded.txt",
    "set del loaded 10.2.0.0/16",
    "set add loaded 10.3.0.0/16 --ttl 3h",
    "block 10.0.0.4 10.0.0.2 10.0.0.5 --by fail2ban:sshd --reason guessing --ttl 6h",
    "unblock 10.0.0.5",
    "set load block cron.txt --by cron --reason nightly",
    "block 10.0.0.7 --by cron",
    "pool set spare --cpus 0-1 --balance adaptive",
    "forward set relay --devices eth2 --push-vlan 7",
    "rule add loaded --src @loaded --action drop",
    "rule add brief --src 10.4.0.0/16 --action drop --ttl 4h --before loaded",
    "rule add slow --dport 7 --limit 1/h,burst=3,per=src --limit 1/h,burst=5 --action pass",
    "rule add risky --src 10.5.0.0/16 --action drop --confirm 1h",
    "block 10.0.0.3 --ttl 5h",
];
const DROPPED: [&str; 10] = [
    "10.0.0.4",
    "10.0.0.6",
    "10.0.0.7",
    "10.0.0.1",
    "2001:db8:bad::1",
    "10.0.0.2",
    "10.0.0.3",
    "10.1.0.1",
    "10.3.0.1",
    "10.4.0.1",
];
const LISTINGS: [&str; 10] = [
    "status",
    "rule list",
    "pool list",
    "forward list",
    "set list block",
    "set list loaded",
    "set list bad",
    "why 10.0.0.2",
    "why 10.0.0.5",
    "why 10.0.0.6",
];

/// Writes the lists that [`SETUP_COMMANDS`] load.
fn write_lists(lab: &Lab) {
    lab.write("loaded.txt", "10.1.0.0/16\n10.2.0.0/16\n");
    lab.write("cron.txt", "10.0.0.6\n");
}

/// How many of ten packets from a source the rule `slow` admits.
fn admitted(daemon: &Daemon, source: &str) -> usize {
    let frame = Packet { dport: 7, ..Packet::default() }.from(source).bytes();
    let program = daemon.program("eth3");
    (0..10).filter(|_| program.verdict(&frame) == Program::PASS).count()
}

#[needs(release)]
#[test]
fn a_filled_release_is_upgraded_under_traffic_and_nothing_is_lost() {
    let release = Build::release();
    let lab = Lab::enter();
    let _third = lab.peer(3);
    write_lists(&lab);
    let mut fixture = DaemonUnderTraffic::start_with(&lab, release.daemon(&lab, ""));
    SETUP_COMMANDS.iter().for_each(|line| drop(fixture.daemon.ctl(line)));
    assert_eq!(admitted(&fixture.daemon, "10.6.0.1"), 3);
    let export = fixture.daemon.ctl("export").stdout;
    let listings = LISTINGS.map(|line| fixture.daemon.json(line));
    fixture.traffic.flow();
    fixture.check_counters();

    upgrade(&mut fixture.daemon);
    fixture.check_counters();
    let daemon = &fixture.daemon;
    assert_eq!(daemon.ctl("export").stdout, export);
    for (line, old) in LISTINGS.iter().zip(&listings) {
        // Ignore the rules' counters, which keep rising.
        assert_eq!(incompatibility(old, &daemon.json(line), &["packets", "bytes"]), None, "{line}");
    }
    assert_eq!(problems(daemon), "");
    // The token buckets survive: the first source's is empty, and the rule's total has two tokens
    // left.
    assert_eq!([admitted(daemon, "10.6.0.1"), admitted(daemon, "10.6.0.2")], [0, 2]);
    assert!(drops("eth3", "10.5.0.1"));

    daemon.ctl("rollback");
    write_policy(daemon, 1);
    daemon.ctl("reload");
    fixture.end_traffic();

    // The release leaves nothing in the kernel except its outcome counters, which this build still
    // reads.
    let mut upgraded = Resources::when_settled(&fixture.daemon).in_the_kernel();
    assert!(upgraded.0.remove(&Path::new(PINS).join("ledger-1/outcomes")));
    for restart in [|_: &mut Daemon| {}, Daemon::reboot] {
        restart(&mut fixture.daemon);
        assert!(DROPPED.iter().all(|source| drops("eth3", source)));
        assert!(!drops("eth3", "10.2.0.1") && !drops("eth3", "10.5.0.1"));
    }
    assert_eq!(upgraded, Resources::when_settled(&fixture.daemon).in_the_kernel());

    // A load replaces exactly the entries that the release loaded.
    lab.write("cron.txt", "10.0.0.8\n");
    fixture.daemon.ctl("set load block cron.txt --by cron");
    assert!(drops("eth3", "10.0.0.7") && !drops("eth3", "10.0.0.6"));
}

#[needs(release)]
#[test]
fn a_wait_that_a_release_began_ends_by_itself() {
    let release = Build::release();
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = release.daemon(&lab, "[interfaces.eth1]");
    daemon.resume();
    daemon.ctl(&format!("block 10.0.0.1 --confirm {}", scaled(2, 20)));
    upgrade(&mut daemon);
    eventually("the ban is undone", || !drops("eth1", "10.0.0.1"));
    daemon.try_ctl("confirm").ends(1, &["too late"]);
}
