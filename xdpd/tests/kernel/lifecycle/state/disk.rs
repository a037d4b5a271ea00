//! With a full disk, changes that add to the policy are refused, but those that end a lockout still
//! work.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::thread;

use nix::mount::{MntFlags, umount2};
use nix::sys::statvfs::statvfs;
use tokio_stream::Stream;
use tonic::Code;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, eventually, run, scaled};
use xdpd_proto::v1::LoadSetRequest;

use crate::support::probe::{drops, is_member, problems, program_id, revision};

/// The daemon's state folder, on a filesystem of its own.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(lab: &Lab, bytes: u64) -> Self {
        let state = lab.dir().join("state");
        fs::create_dir(&state).unwrap();
        run(&format!("mount -t tmpfs -o size={bytes} tmpfs {}", state.display()));
        Self(state)
    }

    pub fn free(&self) -> u64 {
        let disk = statvfs(&self.0).unwrap();
        disk.blocks_available() * disk.fragment_size()
    }

    /// Fills the disk until only `left` bytes are free.
    fn fill(&self, left: u64) {
        let mut filler =
            File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        io::copy(&mut io::repeat(1).take(self.free().saturating_sub(left)), &mut filler).unwrap();
    }

    fn make_room(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

/// The messages of a `LoadSet` with `count` consecutive addresses, starting at 11.0.0.0.
pub fn hosts(set: &'static str, count: u32) -> impl Stream<Item = LoadSetRequest> {
    const PART: u32 = 1 << 16;
    tokio_stream::iter((0..count).step_by(PART as usize).map(move |first| {
        let pack = |host: u32| [32].into_iter().chain((host + (11 << 24)).to_be_bytes());
        let packed = (first..count.min(first + PART)).flat_map(pack).collect();
        LoadSetRequest { set: set.into(), packed, ..Default::default() }
    }))
}

#[test]
fn a_full_disk_refuses_changes_and_leaves_everything_agreeing() {
    let lab = Lab::enter();
    let _peers = (lab.peer(1), lab.peer(2));
    let disk = SmallDisk::mount(&lab, 4 << 20);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    daemon.ctl("block 10.0.0.1");
    let before = (daemon.ctl("export").stdout, revision(&daemon));
    let assert_unchanged = |daemon: &Daemon| {
        assert_eq!((daemon.ctl("export").stdout, revision(daemon)), before);
        assert!(drops("eth1", "10.0.0.1") && !drops("eth1", "10.0.0.2"));
        assert_eq!(program_id("eth2"), None);
    };
    disk.fill(0);
    lab.write("list.txt", "10.0.0.2\n");
    daemon.configure("interfaces.eth1.default = 'drop'");
    let refuse_all = || {
        for line in [
            "block 10.0.0.2",
            "set load block list.txt",
            "rule add all --action drop",
            "attach eth2",
            "attach eth2 --promiscuous",
            "reload",
        ] {
            daemon.try_ctl(line).ends(1, &["disk is full"]);
        }
    };
    let dropped = || daemon.metrics().sum("packets_total action=drop");
    let (program, dropped_before) = (daemon.program("eth1"), dropped());
    let frame = Packet::default().from("10.0.0.2").bytes();
    thread::scope(|scope| {
        let changes = scope.spawn(refuse_all);
        for _ in (0..100_000).take_while(|_| !changes.is_finished()) {
            program.run(&frame, 20_000);
        }
    });
    assert_eq!(dropped(), dropped_before, "a refused change reached the packets");
    assert_unchanged(&daemon);
    eventually("the status says so", || problems(&daemon).contains("bans may be refused"));
    daemon.configure("[interfaces.eth1]");
    daemon.reboot();
    assert_unchanged(&daemon);

    disk.make_room();
    daemon.ctl("set load block list.txt");
    daemon.reboot();
    assert!(drops("eth1", "10.0.0.1") && drops("eth1", "10.0.0.2"));
    assert_eq!(problems(&daemon), "");
}

/// Each amount of free space makes a different write fail, up to the commit itself.
#[test]
fn whichever_write_fails_a_restart_has_just_what_was_acknowledged() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let disk = SmallDisk::mount(&lab, 4 << 20);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    daemon.ctl("block 10.0.0.1");
    let mut outcomes = Vec::new();
    for pages in 0..7 {
        let address = format!("10.0.1.{pages}");
        disk.fill(pages * 4096);
        let is_banned = daemon.try_ctl(&format!("block {address}")).status == 0;
        assert_eq!(drops("eth1", &address), is_banned, "{pages}");
        daemon.kill();
        disk.make_room();
        daemon.resume();
        assert_eq!(drops("eth1", &address), is_banned, "{pages}");
        outcomes.push(is_banned);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false), "{outcomes:?}");
}

#[test]
fn every_way_back_in_works_and_says_that_it_is_not_yet_durable() {
    let lab = Lab::enter();
    let _peers = (lab.peer(1), lab.peer(2));
    let disk = SmallDisk::mount(&lab, 4 << 20);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    for line in [
        "attach eth2 --default drop --promiscuous",
        "block 10.0.0.1 10.0.0.9",
        "rule add one --src 10.0.0.2 --action drop",
        "rule add two --src 10.0.0.3 --action drop --confirm 1h",
    ] {
        daemon.ctl(line);
    }
    disk.fill(0);
    for line in ["rollback", "unblock 10.0.0.1", "rule del one", "detach eth2", "unblock 10.0.0.1"]
    {
        daemon.ctl(line).ends(0, &["not yet durable", "disk is full"]);
        assert!(problems(&daemon).contains("not yet durable"), "{line}");
    }
    let assert_open = || {
        assert_eq!(
            [1, 2, 3, 9].map(|host| drops("eth1", &format!("10.0.0.{host}"))),
            [false, false, false, true]
        );
        assert_eq!(program_id("eth2"), None);
        assert!(!run("ip link show eth2").contains("PROMISC"));
    };
    assert_open();
    daemon.try_ctl("block 10.0.0.1").ends(1, &["disk is full"]);

    disk.make_room();
    eventually("the disk has caught up", || problems(&daemon).is_empty());
    daemon.reboot();
    assert_open();

    disk.fill(0);
    daemon.ctl("reset");
    assert!(!drops("eth1", "10.0.0.9"));
}

#[test]
fn a_wait_for_confirmation_ends_on_a_full_disk() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let disk = SmallDisk::mount(&lab, 4 << 20);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    daemon.ctl("block 10.0.0.1 --confirm 2s");
    disk.fill(0);
    eventually("the ban is undone", || !is_member(&daemon, "block", "10.0.0.1"));
    assert!(!drops("eth1", "10.0.0.1"));
    daemon.reboot();
    assert!(!drops("eth1", "10.0.0.1"));

    disk.make_room();
    eventually("the disk has caught up", || problems(&daemon).is_empty());
}

#[test]
fn a_list_that_does_not_fit_leaves_the_room_for_bans() {
    let lab = Lab::enter();
    let disk = SmallDisk::mount(&lab, 8 << 20);
    let mut daemon = Daemon::start(&lab, "");
    let load = |daemon: &Daemon, count| {
        daemon.call(async |mut client| client.load_set(hosts("big", count)).await)
    };
    let refusal = load(&daemon, 2_000_000).unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.message().contains("MiB free where the entries need"), "{refusal}");
    assert!(disk.free() > 7 << 20);
    daemon.ctl("block 10.0.0.1");

    // The same holds for entries with an expiry, which take more space, and for a list file in the
    // config.
    let lines = |count: u32, end: &str| -> String {
        (0..count)
            .map(|host| format!("2001:db8::{:x}:{:x}{end}\n", host >> 16, host & 0xFFFF))
            .collect()
    };
    lab.write("list", lines(100_000, " runtime 2999-01-01T00:00:00Z"));
    daemon.try_ctl("set load big list").ends(1, &["disk is full"]);
    lab.write("list", lines(300_000, ""));
    daemon.configure("sets.big.files = ['list']");
    daemon.reboot();
    assert!(problems(&daemon).contains("last good"));
    daemon.ctl("block 10.0.0.3");
    daemon.reload("");

    // Destroying a list frees its space, even if the disk has filled up since it was loaded.
    load(&daemon, scaled(700_000, 400_000)).unwrap();
    disk.fill(64 << 10);
    daemon.ctl("set destroy big");
    eventually("the room is back", || disk.free() > 1 << 20);
    daemon.ctl("block 10.0.0.2");
    assert_eq!(problems(&daemon), "");
}
