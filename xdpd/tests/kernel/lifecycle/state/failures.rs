//! When the kernel or the database fails, nothing is half done.

use std::collections::BTreeMap;
use std::fs;

use xdpd_lab::{Daemon, Lab, Ran, run};

use crate::lifecycle::no_gap::resources::files_in;
use crate::support::probe::{drops, is_member, program_id, revision};

/// Raises the descriptor limit by one at each attempt, so that each kernel call of a swap fails in
/// turn.
#[test]
fn a_failure_at_any_step_of_a_swap_leaves_the_old_policy() {
    let lab = Lab::enter();
    let _peers = (lab.peer(1), lab.peer(2), lab.peer(3));
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]\n[interfaces.eth2]");
    let before = (daemon.ctl("export").stdout, revision(&daemon));
    let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    let limit = |daemon: &Daemon, most: usize| {
        run(&format!("prlimit --pid {} --nofile={most}:", daemon.pid()));
    };
    let new = "interfaces = { eth1 = {}, eth2 = {}, eth3 = {} }\nsets.block.entries = ['10.0.0.1']";
    let mut failures = 0;
    for spare in 1..200 {
        daemon.configure(new);
        limit(&daemon, open + spare);
        let ran = daemon.try_ctl("reload");
        limit(&daemon, 1024);
        if ran.status == 0 {
            break;
        }
        ran.ends(1, &[]);
        failures += 1;
        if failures == 10 {
            daemon.configure("[interfaces.eth1]\n[interfaces.eth2]");
            daemon.reboot();
        }
        assert_eq!((daemon.ctl("export").stdout, revision(&daemon)), before);
        assert!(!drops("eth1", "10.0.0.1") && !drops("eth2", "10.0.0.1"));
        assert_eq!(program_id("eth3"), None);
    }
    assert!(failures > 10, "only {failures} attempts failed");
    assert!(["eth1", "eth2", "eth3"].iter().all(|device| drops(device, "10.0.0.1")));
}

#[test]
fn a_driver_that_refuses_undoes_the_whole_attach() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    // For native XDP, a veth needs as many receive queues as its peer has transmit queues.
    run("ip link add narrow numrxqueues 1 numtxqueues 4 type veth peer name wide numtxqueues 4");
    let mut daemon = Daemon::start(&lab, "");
    daemon.try_ctl("attach eth1 narrow --mode native").ends(1, &["narrow", "queues"]);
    for restart in [|_: &mut Daemon| {}, Daemon::reboot] {
        restart(&mut daemon);
        assert_eq!(program_id("eth1"), None);
        assert_eq!(daemon.json("status")["interfaces"], serde_json::json!([]));
    }
}

#[test]
fn a_damaged_or_newer_database_stops_the_daemon_and_nothing_else() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    daemon.ctl("block 10.0.0.1");
    daemon.stop();
    let (path, program) = (daemon.path("state/state.db"), program_id("eth1"));
    let good = fs::read(&path).unwrap();
    let overwritten = |at: usize, bytes: &[u8]| {
        let mut file = good.clone();
        file[at..at + bytes.len()].copy_from_slice(bytes);
        file
    };
    let config_text = good.windows(11).position(|bytes| bytes == b"version = 1").unwrap();
    // The offset of `user_version`, the schema version, in SQLite's file header.
    let user_version = 60;
    for (contents, complaint) in [
        (overwritten(user_version, &1000u32.to_be_bytes()), "newer"),
        (overwritten(0, b"something else"), "damaged"),
        (overwritten(8192, &[0xFF; 4096]), "damaged"),
        (overwritten(config_text, b"#"), "damaged"),
        (good[..good.len() / 2].to_vec(), "damaged"),
        (Vec::new(), "damaged"),
    ] {
        fs::write(&path, contents).unwrap();
        let files = || -> BTreeMap<_, _> {
            let paths = files_in(&daemon.path("state")).into_iter();
            paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
        };
        let before = files();
        Ran::of(&mut daemon.command()).ends(1, &["state.db", complaint]);
        assert!(files() == before, "the files were touched");
        assert_eq!(program_id("eth1"), program);
        assert!(drops("eth1", "10.0.0.1"));
    }
    fs::write(&path, good).unwrap();
    daemon.resume();
    assert!(is_member(&daemon, "block", "10.0.0.1"));
}
