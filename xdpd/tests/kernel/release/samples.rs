//! The databases that each release wrote can be opened without losing anything.
//!
//! Each folder in `xdpd/tests/samples` holds one release's state folder, and in `answers.json` what
//! that release's xdpctl reported just before the daemon stopped. Never regenerate them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use xdpd_lab::{Daemon, Lab, eventually};

use super::incompatibility;
use crate::lifecycle::state::disk::SmallDisk;
use crate::support::probe::{drops, problems};

/// A state database, and the answers that go with it.
struct Sample(&'static [u8], &'static str);

const OF_2A5D141: Sample = Sample(
    include_bytes!("../../samples/2a5d141/state.db"),
    include_str!("../../samples/2a5d141/answers.json"),
);
/// This sample also has holders, a feed, a copy of the fleet's records, a pending change and an
/// ongoing attack.
const OF_C71DBC1: Sample = Sample(
    include_bytes!("../../samples/c71dbc1/state.db"),
    include_str!("../../samples/c71dbc1/answers.json"),
);

/// Prepares a daemon on a sample, without starting it. Its config is invalid, so that it runs the
/// stored policy.
fn daemon_on(lab: &Lab, Sample(database, _): &Sample) -> Daemon {
    fs::create_dir_all(lab.dir().join("state")).unwrap();
    lab.write("state/state.db", database);
    Daemon::new(lab, "this is no TOML")
}

#[test]
fn each_opens_whole_and_stays_so_after_its_migration() {
    for sample in [OF_2A5D141, OF_C71DBC1] {
        let lab = Lab::enter();
        let _peers = [0, 1, 2, 3].map(|number| lab.peer(number));
        let mut daemon = daemon_on(&lab, &sample);
        let answers: BTreeMap<String, Value> = serde_json::from_str(sample.1).unwrap();
        assert!(answers.len() >= 5);
        for restart in [Daemon::resume, Daemon::reboot] {
            restart(&mut daemon);
            for (line, old) in &answers {
                let free = ["packets", "bytes"];
                assert_eq!(incompatibility(old, &daemon.json(line), &free), None, "{line}");
            }
            let dropped = ["10.0.0.1", "10.0.0.2", "10.1.0.1", "10.3.0.1", "10.4.0.1"];
            assert!(
                dropped.iter().all(|source| drops("eth3", source)) && !drops("eth3", "10.2.0.1")
            );
        }

        // A load replaces the entries that the release loaded, and keeps those that it added one by
        // one.
        daemon.ctl("rollback");
        lab.write("list", "10.7.0.0/16");
        daemon.ctl("set load loaded list");
        assert!(drops("eth3", "10.3.0.1") && !drops("eth3", "10.1.0.1"));
    }
}

/// The first release loaded `::ffff:192.0.2.8` and `::ffff:0:0/96` into the set `mapped`, and added
/// `::ffff:192.0.2.7` for a hundred years.
#[test]
fn a_mapped_address_that_was_stored_as_ipv6_is_dropped_at_last() {
    let lab = Lab::enter();
    let _peer = lab.peer(3);
    let mut daemon = daemon_on(&lab, &OF_2A5D141);
    daemon.resume();
    assert!(
        drops("eth3", "192.0.2.7") && drops("eth3", "192.0.2.8") && !drops("eth3", "192.0.2.9")
    );
    assert!(daemon.ctl("set test mapped 192.0.2.7").stdout.contains("until 212"));
    daemon.ctl("set del mapped ::ffff:192.0.2.7 ::ffff:192.0.2.8");
    daemon.reboot();
    assert_eq!(daemon.entries("mapped"), 1);
}

/// Writes parts of a list until the disk is full. The first release left this behind when it
/// refused a load for lack of space.
fn fill_with_an_unfinished_list(database: &Path) {
    let db = rusqlite::Connection::open(database).unwrap();
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA wal_autocheckpoint = 256").unwrap();
    let sql = "INSERT INTO blobs VALUES (zeroblob(32), ?, zeroblob(163840))";
    assert!((0..1000).any(|part| db.execute(sql, [part]).is_err()));
}

/// Even deleting rows needs a few free pages, and the release may have left none. So `free_some`
/// gets a file of `spare` bytes that it can remove.
fn clears_a_full_disk(spare: usize, free_some: impl FnOnce(&mut Daemon, &Path)) {
    let lab = Lab::enter();
    let _peers = [1, 2, 3].map(|number| lab.peer(number));
    let disk = SmallDisk::mount(&lab, 8 << 20);
    let mut daemon = daemon_on(&lab, &OF_2A5D141);
    let other_file = lab.write("state/other", vec![1; spare]);
    fill_with_an_unfinished_list(&daemon.path("state/state.db"));
    assert!(disk.free() < 1 << 20);

    daemon.resume();
    let bans = daemon.entries("block");
    free_some(&mut daemon, &other_file);
    eventually("the room is back", || disk.free() > 7 << 20);
    daemon.ctl("block 10.0.0.9");
    daemon.reload("");
    assert_eq!((problems(&daemon), daemon.entries("block")), ("".into(), bans + 1));
}

#[test]
fn a_disk_that_a_refused_load_left_full_is_cleared() {
    clears_a_full_disk(256 << 10, |_, file| fs::remove_file(file).unwrap());
}

#[test]
fn the_migration_does_not_take_the_room_that_clearing_a_full_disk_needs() {
    clears_a_full_disk(64 << 10, |daemon, file| {
        daemon.stop();
        fs::remove_file(file).unwrap();
        daemon.resume();
    });
}
