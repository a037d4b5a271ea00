//! After a reboot, a device is attached in the mode that it last ran in, so that the host's network
//! configuration can still be applied.

use xdpd_lab::{Daemon, Lab, Namespace, Ran, eventually, run};

use crate::support::probe::problems;

/// Creates eth0 as a NIC is at boot: down, and with all its channels. Its peer has two transmit
/// queues.
fn plug_in(far: &Namespace) {
    run(&format!(
        "ip link add eth0 numrxqueues 4 numtxqueues 4 type veth peer name wire numrxqueues 4 numtxqueues 2 netns {}",
        far.path()
    ));
    far.run("ip link set wire up");
}

fn configure(rx_channels: u32) {
    run(&format!("ethtool -L eth0 rx {rx_channels}"));
    run("ip link set eth0 up");
    eventually("eth0 is up", || run("ip link show eth0").contains("state UP"));
}

/// Simulates a reboot by recreating eth0. If `is_late`, the device appears after xdpd has started.
fn reboot(daemon: &mut Daemon, far: &Namespace, is_late: bool) {
    // Any policy change makes the daemon store each interface's mode and channels.
    daemon.ctl("rule add nudge --dport 1 --action drop");
    daemon.ctl("rule del nudge");
    daemon.stop();
    Ran::of(daemon.command().arg("--cleanup")).ok();
    run("ip link del eth0");
    if is_late {
        daemon.resume();
        plug_in(far);
    } else {
        plug_in(far);
        daemon.resume();
    }
}

fn note(daemon: &Daemon) -> String {
    daemon.interface("eth0")["problem"].as_str().unwrap().into()
}

fn mode(daemon: &Daemon) -> String {
    eventually("eth0 is attached", || daemon.interface("eth0")["attached"] == true);
    daemon.interface("eth0")["mode"].as_str().unwrap().into()
}

#[test]
fn an_interface_that_ran_in_generic_mode_can_be_configured_again() {
    let (lab, far) = (Lab::enter(), Namespace::create());
    plug_in(&far);
    configure(1);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth0]");
    let refused = note(&daemon);
    assert!(refused.contains("peer in another namespace"), "{refused}");
    for is_late in [false, true] {
        reboot(&mut daemon, &far, is_late);
        assert_eq!(mode(&daemon), "generic");
        assert!(note(&daemon).contains("not configured yet"), "{}", note(&daemon));
        // A native program would make the driver refuse this.
        configure(1);
        eventually("the cause is the old one", || note(&daemon) == refused);
    }
    daemon.kill();
    daemon.resume();
    assert_eq!(note(&daemon), refused);

    // This time the host configures enough channels for native mode.
    reboot(&mut daemon, &far, false);
    configure(4);
    eventually("the status says so", || note(&daemon).contains("native mode has become possible"));
    assert_eq!((mode(&daemon), problems(&daemon)), ("generic".into(), String::new()));
    reboot(&mut daemon, &far, false);
    assert_eq!(mode(&daemon), "native");
}

#[test]
fn an_interface_that_must_be_native_waits_for_its_configuration() {
    let (lab, far) = (Lab::enter(), Namespace::create());
    plug_in(&far);
    configure(1);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth0]");
    daemon.stop();
    Ran::of(daemon.command().arg("--cleanup")).ok();
    run("ip link del eth0");
    plug_in(&far);
    daemon.configure("interfaces.eth0.mode = 'native'");
    daemon.resume();
    assert!(problems(&daemon).contains("could keep eth0 off the network"));
    configure(2);
    assert_eq!(mode(&daemon), "native");
}

#[test]
fn an_interface_that_ran_natively_with_fewer_channels_gets_them_first() {
    let (lab, far) = (Lab::enter(), Namespace::create());
    let rx_channels = || {
        let listing = run("ethtool -l eth0");
        listing.rsplit_once("RX:").unwrap().1.split_whitespace().next().unwrap().to_owned()
    };
    plug_in(&far);
    configure(2);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth0]");
    for is_late in [false, true] {
        reboot(&mut daemon, &far, is_late);
        assert_eq!((mode(&daemon), rx_channels()), ("native".into(), "2".into()));
        configure(2);
    }
    // A detach forgets the stored channels.
    daemon.ctl("detach eth0");
    reboot(&mut daemon, &far, false);
    daemon.ctl("attach eth0");
    assert_eq!(rx_channels(), "4");
}

#[test]
fn the_status_says_when_the_cause_of_a_fallback_has_passed() {
    let lab = Lab::enter();
    run(
        "ip link add eth0 numrxqueues 4 numtxqueues 4 type veth peer name far numrxqueues 4 numtxqueues 4",
    );
    run("ethtool -L eth0 rx 1");
    let daemon = Daemon::start(&lab, "interfaces.eth0.default = 'drop'");
    assert!(note(&daemon).ends_with("(run `ethtool -L eth0 rx 4`)"), "{}", note(&daemon));
    run("ethtool -L eth0 rx 4");
    run("ip link set eth0 up");
    eventually("the status says so", || note(&daemon).contains("has become possible"));
    let advice = note(&daemon);
    for command in advice.split('`').nth(1).unwrap().split("&&") {
        daemon.ctl(command.trim().strip_prefix("xdpctl").unwrap());
    }
    assert_eq!((mode(&daemon), note(&daemon)), ("native".into(), String::new()));
}
