//! Interfaces and forward devices come and go, and the daemon follows.

use std::time::Duration;

use xdpd_lab::{Daemon, Lab, Namespace, Peer, eventually, run, scaled};

use crate::support::probe::{arrives, problems, program_id, revision};

const BANNED: &str = "192.0.2.1";
const FILTER: &str = "interfaces.eth1 = {}\nsets.block.entries = ['192.0.2.1']";

#[track_caller]
fn assert_attached(daemon: &Daemon, peer: &Peer) {
    eventually("eth1 is attached", || {
        let id = program_id("eth1");
        id.is_some_and(|id| daemon.interface("eth1")["program_id"] == id)
    });
    assert_eq!(problems(daemon), "");
    daemon.expect("interface_attached interface=eth1", 1);
    assert!(arrives(&peer.wire(), &peer.udp(9)));
    assert!(!arrives(&peer.wire(), &peer.udp(9).from(BANNED)));
}

#[track_caller]
fn assert_detached(daemon: &Daemon) {
    eventually("eth1 is let go", || daemon.interface("eth1")["attached"] == false);
    assert!(problems(daemon).contains("eth1"));
    daemon.expect("interface_attached interface=eth1", 0);
}

fn rename(from: &str, to: &str) {
    run(&format!("ip link set {from} down"));
    run(&format!("ip link set {from} name {to}"));
    run(&format!("ip link set {to} up"));
}

fn bring_back(peer: &Peer, from: &Namespace) {
    let (device, home) = (&peer.device, nix::unistd::gettid());
    from.run(&format!("ip link set {device} netns /proc/{home}/ns/net"));
    run(&format!("ip address add {}/24 dev {device}", peer.address(1)));
    run(&format!("ip link set {device} up"));
    peer.wait_until_up();
}

#[test]
fn an_interface_is_followed_through_its_whole_life() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, FILTER);
    assert_detached(&daemon);
    let peer = lab.peer(1);
    assert_attached(&daemon, &peer);

    run("ip link delete eth1");
    assert_detached(&daemon);
    peer.plug_in("");
    assert_attached(&daemon, &peer);

    rename("eth1", "other");
    assert_detached(&daemon);
    assert_eq!(program_id("other"), None);
    rename("other", "eth1");
    peer.wait_until_up();
    assert_attached(&daemon, &peer);

    let elsewhere = Namespace::create();
    run(&format!("ip link set eth1 netns {}", elsewhere.path()));
    assert_detached(&daemon);
    assert_eq!(elsewhere.inside(|| program_id("eth1")), None);
    bring_back(&peer, &elsewhere);
    assert_attached(&daemon, &peer);
    // The interface kept its counters through all of this.
    daemon.expect("dropped_packets_total interface=eth1", 4);
}

#[test]
fn what_happened_while_the_daemon_was_down_is_caught_up_with() {
    let lab = Lab::enter();
    let peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, FILTER);
    daemon.kill();
    run("ip link delete eth1");
    peer.plug_in("");
    daemon.resume();
    assert_attached(&daemon, &peer);

    daemon.kill();
    rename("eth1", "old");
    run("ip address flush dev old");
    let successor = lab.peer(1);
    daemon.resume();
    assert_attached(&daemon, &successor);
    assert_eq!(program_id("old"), None);
}

#[test]
fn a_forward_device_is_followed_through_its_whole_life() {
    let lab = Lab::enter();
    let source = lab.peer(1);
    let config = "interfaces.eth1.default = 'forward:out'\nforwards.out.devices = ['eth2']";
    let daemon = Daemon::start(&lab, config);
    let frame = source.udp(9).bytes();
    let is_active =
        || daemon.json("forward list").to_string().contains(r#""active_devices":["eth2"]"#);
    let assert_missing = |times| {
        eventually("eth2 is let go", || !is_active());
        assert!(problems(&daemon).contains("eth2"));
        source.wire().send([&frame]);
        daemon.expect("dropped_packets_total reason=no_target", times);
    };
    let assert_forwards = |sink: &Peer| {
        eventually("eth2 is taken up", || is_active() && problems(&daemon).is_empty());
        let wire = sink.wire().listening();
        source.wire().send([&frame]);
        assert_eq!(wire.receive(Duration::from_secs(30)).as_ref(), Some(&frame));
    };
    assert_missing(1);
    let sink = lab.peer(2);
    assert_forwards(&sink);

    run("ip link delete eth2");
    assert_missing(2);
    sink.plug_in("");
    assert_forwards(&sink);

    rename("eth2", "other");
    assert_missing(3);
    rename("other", "eth2");
    sink.wait_until_up();
    assert_forwards(&sink);

    let elsewhere = Namespace::create();
    run(&format!("ip link set eth2 netns {}", elsewhere.path()));
    assert_missing(4);
    bring_back(&sink, &elsewhere);
    assert_forwards(&sink);
    daemon.expect("devmap_sent_packets_total egress=eth2", 4);
    assert_eq!(daemon.metrics().ledger_difference(), 0);
}

/// As on a container host, the kernel's list of links changes while the daemon is reading it.
#[test]
fn the_churn_of_other_devices_leaves_an_interface_alone() {
    let lab = Lab::enter();
    let pairs = scaled(150, 20);
    let create = (0..pairs).map(|n| format!("link add a{n} group 7 type veth peer name b{n}\n"));
    let create = lab.write("create", create.collect::<String>());
    run(&format!("ip -batch {}", create.display()));
    let peer = lab.peer(1);
    let daemon = Daemon::start(&lab, FILTER);
    let before = (program_id("eth1"), revision(&daemon));
    for _ in 0..3 {
        run("ip link delete group 7");
        run(&format!("ip -batch {}", create.display()));
    }
    assert_attached(&daemon, &peer);
    assert_eq!((program_id("eth1"), revision(&daemon)), before);
    assert!(!daemon.log().contains("not attached"), "{}", daemon.log());
}

#[test]
fn jumbo_frames_are_filtered_or_the_error_names_the_mtu() {
    let lab = Lab::enter();
    let peer = lab.peer(1);
    run("ip link delete eth1");
    peer.plug_in("mtu 9000");
    let daemon = Daemon::start(&lab, "sets.block.entries = ['192.0.2.1']");
    let jumbo = peer.udp(9).with(|packet| packet.payload = vec![7; 9000 - 28]);
    for mode in ["native", "generic", "auto"] {
        let attach = daemon.try_ctl(&format!("attach eth1 --mode {mode}"));
        if mode == "native" && attach.status != 0 {
            attach.ends(1, &["MTU", "9000"]);
            continue;
        }
        attach.ok();
        println!("MTU 9000 works in {mode} mode");
        let before = daemon.metrics().sum("bytes_total action=drop");
        assert!(arrives(&peer.wire(), &jumbo));
        assert!(!arrives(&peer.wire(), &jumbo.clone().from(BANNED)));
        daemon.expect("bytes_total action=drop", before + 9014);
        daemon.ctl("detach eth1");
    }
}
