//! Another build takes over from what this one pinned.

use std::fs;
use std::path::Path;

use xdpd_lab::{Daemon, Lab, binary};

use crate::no_gap::holdings::PINS;
use crate::no_gap::scene::{Scene, write_policy};
use crate::probe::{arrives, problems};

#[test]
fn another_layout_of_the_tables_takes_over_without_a_gap() {
    let lab = Lab::enter();
    let mut scene = Scene::start(&lab);
    let first = scene.daemon.json("status");
    for (number, build) in (1..).zip(["xdpd-next", "xdpd"]) {
        scene.daemon.stop();
        scene.traffic.flow();
        scene.daemon.launcher = vec![binary(build)];
        scene.daemon.resume();
        let status = scene.daemon.json("status");
        assert_eq!(status["tables_layout"] == first["tables_layout"], build == "xdpd");
        assert_eq!(status["ledger_started_at"], first["ledger_started_at"]);
        assert!(!status["notes"].to_string().contains("new ledger"), "{status}");
        scene.traffic.flow();
        scene.daemon.ctl(&format!("block 10.0.0.{number}"));
        write_policy(&scene.daemon, number);
        scene.daemon.ctl("reload");
        scene.check_counters();
    }
    scene.finish();
}

#[test]
fn another_layout_of_the_counters_starts_a_new_ledger_and_says_so() {
    let lab = Lab::enter();
    let peer = lab.peer(1);
    let banned = peer.udp(9).from("192.0.2.1");
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    daemon.ctl("block 192.0.2.1");
    assert!(!arrives(&peer.wire(), &banned));
    daemon.expect("dropped_packets_total", 1);
    let before = daemon.json("status");

    daemon.stop();
    let (own, other) =
        (format!("ledger-{}", before["ledger_layout"]), Path::new(PINS).join("ledger-0"));
    fs::rename(Path::new(PINS).join(own), &other).unwrap();
    daemon.resume();

    let status = daemon.json("status");
    assert!(status["notes"].to_string().contains("new ledger"), "{status}");
    assert_eq!(status["tracepoints"], before["tracepoints"]);
    assert_eq!(problems(&daemon), "");
    assert!(!other.exists());
    daemon.expect("dropped_packets_total", 0);
    assert!(!arrives(&peer.wire(), &banned));
    daemon.expect("dropped_packets_total", 1);
}
