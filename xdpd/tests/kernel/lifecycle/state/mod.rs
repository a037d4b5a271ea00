//! Every change that the daemon acknowledged survives crashes and reboots.

mod apply;
mod backup;
pub mod disk;
mod failures;

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use xdpd_lab::{Daemon, Lab, Ran, eventually};

use crate::support::probe::{arrives, drops, is_member, problems, program_id, revision};

const CONFIG: &str = r#"
    interfaces.eth1 = {}
    sets.bad = { files = ["bad.txt"], entries = ["2001:db8:bad::/48"], exclude = ["192.0.2.7"] }
    rules = [{ name = "bad", src = "@bad", action = "drop" }]
"#;
const FILE_DROPS: [&str; 2] = ["192.0.2.1", "2001:db8:bad::1"];
const RUNTIME_DROPS: [&str; 5] = ["10.0.0.1", "10.0.0.2", "10.1.0.1", "10.2.0.1", "10.3.0.1"];

fn start_with_both_layers(lab: &Lab) -> Daemon {
    lab.write("bad.txt", "192.0.2.0/24\n");
    lab.write("loaded.txt", "10.2.0.0/16\n10.4.0.0/16\n");
    let daemon = Daemon::start(lab, CONFIG);
    for line in [
        "attach eth2 --mode generic",
        "block 10.0.0.1",
        "block 10.0.0.2 --ttl 1h",
        "set add bad 10.1.0.0/16",
        "set load loaded loaded.txt",
        "set del loaded 10.4.0.0/16",
        "pool set workers --cpus 0-1",
        "forward set out --devices eth2",
        "rule add loaded --src @loaded --action drop",
        "rule add brief --src 10.3.0.0/16 --action drop --ttl 2h --before loaded",
        "rule add web --proto tcp --dport 80,443 --action cpu:workers --limit 200/s",
        "rule add relay --proto udp --dport 5000-5009 --action forward:out",
    ] {
        daemon.ctl(line);
    }
    daemon
}

#[track_caller]
fn assert_both_layers_in_force() {
    for device in ["eth1", "eth2"] {
        for source in FILE_DROPS.iter().chain(&RUNTIME_DROPS) {
            assert!(drops(device, source), "{device} passes {source}");
        }
        for source in ["192.0.2.7", "10.4.0.1", "10.0.0.3"] {
            assert!(!drops(device, source), "{device} drops {source}");
        }
    }
}

#[test]
fn the_runtime_layer_survives_a_kill_and_a_reboot() {
    let lab = Lab::enter();
    let (peer, _second) = (lab.peer(1), lab.peer(2));
    let mut daemon = start_with_both_layers(&lab);
    // The export includes each expiry time, so comparing exports shows that none has moved.
    let before = (daemon.ctl("export").stdout, revision(&daemon));
    assert!(before.0.contains("expires_at"));

    daemon.kill();
    assert_both_layers_in_force();
    for restart in [Daemon::resume, Daemon::reboot] {
        restart(&mut daemon);
        assert_eq!((daemon.ctl("export").stdout, revision(&daemon)), before);
        assert_both_layers_in_force();
        assert!(!arrives(&peer.wire(), &peer.udp(9).from("10.0.0.1")));
    }
}

#[test]
fn a_ttl_runs_on_while_the_daemon_is_down() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    daemon.ctl("block 10.0.0.1 --ttl 1h");
    daemon.ctl("rule add brief --src 10.0.0.3 --action drop --ttl 2");
    daemon.ctl("block 10.0.0.2 --ttl 2");
    daemon.kill();
    sleep(Duration::from_secs(2));
    daemon.reboot();
    assert_eq!(
        ["10.0.0.1", "10.0.0.2", "10.0.0.3"].map(|source| drops("eth1", source)),
        [true, false, false]
    );

    daemon.ctl("block 10.0.0.4 --ttl 2");
    daemon.kill();
    daemon.resume();
    eventually("the ban ends", || !is_member(&daemon, "block", "10.0.0.4"));
    assert!(!drops("eth1", "10.0.0.4"));
}

#[test]
fn the_last_good_policy_runs_when_the_config_or_a_list_is_broken() {
    let lab = Lab::enter();
    let _peers = (lab.peer(1), lab.peer(2));
    let mut daemon = start_with_both_layers(&lab);
    fs::remove_file(daemon.path("loaded.txt")).unwrap();
    for (config, list, culprit) in [
        ("[interfaces.eth1", Some("192.0.2.0/24"), "xdpd.toml"),
        (CONFIG, Some("<html>Not Found</html>"), "bad.txt"),
        (CONFIG, None, "bad.txt"),
    ] {
        daemon.configure(config);
        match list {
            Some(list) => drop(lab.write("bad.txt", list)),
            None => fs::remove_file(daemon.path("bad.txt")).unwrap(),
        }
        daemon.reboot();
        assert_both_layers_in_force();
        let problems = problems(&daemon);
        assert!(problems.contains("last good") && problems.contains(culprit), "{problems}");
        daemon.expect("config_last_reload_successful", 0);
    }
    daemon.ctl("block 10.9.0.1");
    assert!(drops("eth1", "10.9.0.1"));

    lab.write("bad.txt", "192.0.2.0/24");
    daemon.ctl("reload");
    assert_eq!(problems(&daemon), "");
    daemon.expect("config_last_reload_successful", 1);
}

#[test]
fn a_broken_config_with_nothing_stored_ends_the_daemon() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let daemon = Daemon::new(&lab, CONFIG);
    // The first attempt must not leave an empty policy behind as the last good one.
    for _ in 0..2 {
        Ran::of(&mut daemon.command()).ends(1, &["bad.txt"]);
    }
    assert_eq!(program_id("eth1"), None);
}

#[test]
fn reset_leaves_only_the_file() {
    let lab = Lab::enter();
    let _peers = (lab.peer(1), lab.peer(2));
    let mut daemon = start_with_both_layers(&lab);
    daemon.ctl("detach eth1");
    assert_eq!(daemon.json("reset")["changed"], true);
    assert_eq!(daemon.json("reset")["changed"], false);
    let export = daemon.ctl("export").stdout;
    daemon.reboot();
    assert_eq!(program_id("eth2"), None);
    assert!(FILE_DROPS.iter().all(|source| drops("eth1", source)));
    assert!(!RUNTIME_DROPS.iter().any(|source| drops("eth1", source)));

    daemon.stop();
    Ran::of(daemon.command().args(["--cleanup", "--purge"])).ok();
    daemon.resume();
    assert_eq!(daemon.ctl("export").stdout, export);
}

#[test]
fn an_export_loads_back_as_the_same_policy() {
    for line in ["export", "export --lists lists"] {
        let lab = Lab::enter();
        let _peers = (lab.peer(1), lab.peer(2));
        let mut daemon = start_with_both_layers(&lab);
        let listings = |daemon: &Daemon| {
            let objects = ["rule list", "pool list", "forward list"].map(|line| {
                let listing = daemon.ctl(&format!("-o json {line}")).stdout;
                listing.replace("\"runtime\"", "\"file\"").replace("\"operator\"", "\"file\"")
            });
            (objects, ["block", "bad", "loaded"].map(|set| daemon.expiries(set)))
        };
        let (before, export) = (listings(&daemon), daemon.ctl(line).stdout);
        assert_eq!(export.contains("10.2.0.0/16"), line == "export");

        daemon.stop();
        Ran::of(daemon.command().args(["--cleanup", "--purge"])).ok();
        lab.write("xdpd.toml", &export);
        daemon.resume();
        assert_eq!(listings(&daemon), before);
        assert_eq!(daemon.ctl("export").stdout, export);
        assert_eq!(daemon.interface("eth2")["mode"], "generic");
        assert_both_layers_in_force();
    }
}
