//! This build takes over what a release stored and pinned.

use std::path::Path;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Program, eventually, scaled};

use super::{Build, lack, upgrade};
use crate::no_gap::holdings::Holdings;
use crate::no_gap::scene::{Scene, write_policy};
use crate::probe::{drops, problems};
use crate::state::disk::{SmallDisk, hosts};

/// None of it concerns the scene's traffic, which comes in on eth1.
const FILLING: [&str; 13] = [
    "attach eth3 --mode generic --promiscuous",
    "block 10.0.0.1 2001:db8:bad::/48",
    "block 10.0.0.2 --ttl 2h",
    "set load loaded loaded.txt",
    "set del loaded 10.2.0.0/16",
    "set add loaded 10.3.0.0/16 --ttl 3h",
    "pool set spare --cpus 0-1 --balance adaptive",
    "forward set relay --devices eth2 --push-vlan 7",
    "rule add loaded --src @loaded --action drop",
    "rule add brief --src 10.4.0.0/16 --action drop --ttl 4h --before loaded",
    "rule add slow --dport 7 --limit 1/h,burst=3,per=src --limit 1/h,burst=5 --action pass",
    "rule add risky --src 10.5.0.0/16 --action drop --confirm 1h",
    "block 10.0.0.3 --ttl 5h",
];
const DROPPED: [&str; 7] =
    ["10.0.0.1", "2001:db8:bad::1", "10.0.0.2", "10.0.0.3", "10.1.0.1", "10.3.0.1", "10.4.0.1"];
const LISTINGS: [&str; 7] = [
    "status",
    "rule list",
    "pool list",
    "forward list",
    "set list block",
    "set list loaded",
    "set list bad",
];

/// How many of ten packets from a source the rule `slow` admits.
fn admitted(daemon: &Daemon, source: &str) -> usize {
    let frame = Packet { dport: 7, ..Packet::default() }.from(source).bytes();
    let program = daemon.program("eth3");
    (0..10).filter(|_| program.verdict(&frame) == Program::PASS).count()
}

#[test]
fn a_filled_release_is_upgraded_under_traffic_and_nothing_is_lost() {
    for release in Build::releases() {
        let lab = Lab::enter();
        let _third = lab.peer(3);
        lab.write("loaded.txt", "10.1.0.0/16\n10.2.0.0/16\n");
        let mut scene = Scene::start_with(&lab, release.daemon(&lab, ""));
        FILLING.iter().for_each(|line| drop(scene.daemon.ctl(line)));
        assert_eq!(admitted(&scene.daemon, "10.6.0.1"), 3);
        let export = scene.daemon.ctl("export").stdout;
        let listings = LISTINGS.map(|line| scene.daemon.json(line));
        scene.traffic.flow();
        scene.check_counters();

        upgrade(&mut scene.daemon);
        scene.check_counters();
        let daemon = &scene.daemon;
        assert_eq!(daemon.ctl("export").stdout, export);
        for (line, old) in LISTINGS.iter().zip(&listings) {
            // The rules go on counting.
            assert_eq!(lack(old, &daemon.json(line), &["packets", "bytes"]), None, "{line}");
        }
        assert_eq!(problems(daemon), "");
        // One source has used up its own bucket, and has left two packets of the rule's.
        assert_eq!([admitted(daemon, "10.6.0.1"), admitted(daemon, "10.6.0.2")], [0, 2]);
        assert!(drops("eth3", "10.5.0.1"));

        daemon.ctl("rollback");
        write_policy(daemon, 1);
        daemon.ctl("reload");
        scene.end_traffic();

        // The release has left nothing in the kernel that this build would not have made.
        let upgraded = Holdings::at_rest(&scene.daemon).in_the_kernel();
        for restart in [|_: &mut Daemon| {}, Daemon::reboot] {
            restart(&mut scene.daemon);
            assert!(DROPPED.iter().all(|source| drops("eth3", source)));
            assert!(!drops("eth3", "10.2.0.1") && !drops("eth3", "10.5.0.1"));
        }
        assert_eq!(upgraded, Holdings::at_rest(&scene.daemon).in_the_kernel());
    }
}

#[test]
fn a_wait_that_a_release_began_ends_by_itself() {
    for release in Build::releases() {
        let lab = Lab::enter();
        let _peer = lab.peer(1);
        let mut daemon = release.daemon(&lab, "[interfaces.eth1]");
        daemon.resume();
        daemon.ctl(&format!("block 10.0.0.1 --confirm {}", scaled(2, 20)));
        upgrade(&mut daemon);
        eventually("the ban is undone", || !drops("eth1", "10.0.0.1"));
        daemon.try_ctl("confirm").ends(1, &["too late"]);
    }
}

#[test]
fn a_mapped_address_that_was_stored_as_ipv6_is_banned_at_last() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Build::release("2a5d141").daemon(&lab, "[interfaces.eth1]");
    daemon.resume();
    lab.write("list", "::ffff:192.0.2.8\n::ffff:0:0/96\n");
    daemon.ctl("set load block list");
    daemon.ctl("block ::ffff:192.0.2.7 --ttl 1h");
    let listing = daemon.ctl("set list block").stdout;
    let expiry = listing.split_whitespace().find(|word| word.ends_with('Z')).unwrap();
    assert!(!drops("eth1", "192.0.2.7"));

    upgrade(&mut daemon);
    assert!(
        drops("eth1", "192.0.2.7") && drops("eth1", "192.0.2.8") && !drops("eth1", "192.0.2.9")
    );
    assert!(daemon.ctl("set test block 192.0.2.7").stdout.contains(expiry));
    daemon.ctl("unblock ::ffff:192.0.2.7 ::ffff:192.0.2.8");
    daemon.reboot();
    assert_eq!(daemon.json("set list block")["entries"].as_array().unwrap().len(), 1);
    // That xdpctl sends a mapped address as it stands.
    daemon.ctl("set load block list");
    assert!(drops("eth1", "192.0.2.8"));
}

/// Even deleting takes a few pages, and the release may have left none. `free_some` is given a file
/// of `spare` bytes to remove.
fn clears_a_full_disk(spare: usize, free_some: impl FnOnce(&mut Daemon, &Path)) {
    let lab = Lab::enter();
    let disk = SmallDisk::mount(&lab, 8 << 20);
    let mut daemon = Build::release("2a5d141").daemon(&lab, "");
    daemon.resume();
    daemon.ctl("block 10.0.0.1");
    let other_file = lab.write("state/other", vec![1; spare]);
    daemon.call(async |mut client| client.load_set(hosts("big", 2_000_000)).await.unwrap_err());
    assert!(disk.free() < 1 << 20);

    upgrade(&mut daemon);
    free_some(&mut daemon, &other_file);
    eventually("the room is back", || disk.free() > 7 << 20);
    daemon.ctl("block 10.0.0.2");
    assert_eq!(problems(&daemon), "");
    assert_eq!(daemon.json("set list")["sets"][0]["entries"], 2);
}

#[test]
fn a_disk_that_a_refused_load_left_full_is_cleared() {
    clears_a_full_disk(256 << 10, |_, file| std::fs::remove_file(file).unwrap());
}

#[test]
fn the_migration_does_not_take_the_room_that_clearing_a_full_disk_needs() {
    clears_a_full_disk(64 << 10, |daemon, file| {
        daemon.stop();
        std::fs::remove_file(file).unwrap();
        daemon.resume();
    });
}
