//! Attaching and detaching, and what that does to an interface.

use std::fs;
use std::path::{Path, PathBuf};

use aya::Ebpf;
use aya::programs::{Xdp, XdpMode};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Program, Ran, binary, eventually, run};

use crate::support::testbed::{MODES, Testbed};

fn has_program(device: &str) -> bool {
    run(&format!("ip link show {device}")).contains("xdp")
}

fn pins_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|item| item.unwrap().path());
    let mut pins: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { pins_under(&path) } else { vec![path] }).collect();
    pins.sort();
    pins
}

fn pins() -> Vec<PathBuf> {
    pins_under(Path::new("/sys/fs/bpf/xdpd"))
}

#[test]
fn attach_twice_and_detach_once() {
    let bed = Testbed::new(1, "");
    let before = pins();
    for mode in MODES {
        for changed in [true, false] {
            assert_eq!(bed.json(&format!("attach eth0 --mode {mode}"))["changed"], changed);
        }
        assert_eq!(run("ip link show eth0").contains("xdpgeneric"), mode == "generic");
        bed.expect(&format!("interface_attached interface=eth0 mode={mode}"), 1);
        let id = bed.interface("eth0")["program_id"].as_u64().unwrap() as u32;
        bed.ctl("detach eth0");
        assert!(!has_program("eth0"));
        assert_eq!(pins(), before);
        eventually("the program is unloaded", || Program::by_id(id).is_none());
    }
}

#[test]
fn a_bare_attach_brings_back_the_files_settings() {
    let bed = Testbed::new(1, "interfaces.eth0.default = 'drop'");
    bed.ctl("attach eth0 --default pass");
    assert!(bed.passes(&Packet::default()));
    bed.ctl("detach eth0");
    bed.ctl("reload").ends(0, &["eth0 stays detached"]);
    assert!(!has_program("eth0"));
    bed.ctl("attach eth0");
    bed.send(&Packet::default(), 5);
    bed.expect("dropped_packets_total reason=default", 5);
}

#[test]
fn a_refusal_names_the_cause_and_changes_nothing() {
    let bed = Testbed::new(3, "interfaces.eth0.mode = 'native'");
    let mut baseline = Ebpf::load_file(binary("baselines.bpf.o")).unwrap();
    let program: &mut Xdp = baseline.program_mut("pass").unwrap().try_into().unwrap();
    program.load().unwrap();
    program.attach("eth2", XdpMode::Driver).unwrap();
    let state = || (bed.json("status"), bed.ctl("export").stdout, pins(), run("ip link"));
    let before = state();
    for (line, words) in [
        ("attach eth1 eth9", &["no interface eth9"][..]),
        ("attach eth1 eth2 --promiscuous", &["eth2", "XDP program"]),
        ("attach eth2 --mode generic", &["eth2", "XDP program"]),
        ("attach lo", &["lo", "Ethernet"]),
        ("attach eth0 --mode generic", &["detach eth0"]),
        ("attach eth1 --default cpu:nobody", &["nobody"]),
        ("pool set far --cpus 0,250", &["CPU 250"]),
        ("forward set out --devices eth1,eth9", &["eth9"]),
    ] {
        bed.try_ctl(line).ends(1, words);
        assert_eq!(state(), before, "{line}");
    }
}

#[test]
fn auto_mode_falls_back_with_a_warning() {
    let bed = Testbed::new(0, "");
    // A veth refuses native XDP if it has fewer receive queues than its peer has transmit queues.
    run(
        "ip link add eth0 numrxqueues 1 numtxqueues 1 type veth peer name far numrxqueues 4 numtxqueues 4",
    );
    bed.try_ctl("attach eth0 --mode native").ends(1, &["eth0", "native"]);
    bed.ctl("attach eth0").ends(0, &["generic"]);
    assert_eq!(bed.interface("eth0")["mode"], "generic");
}

#[test]
fn nic_settings_are_set_and_put_back() {
    let bed = Testbed::new(1, "pools.one.cpus = '0'");
    let strips_tags = || run("ethtool -k eth0").contains("rx-vlan-offload: on");
    let settings = || (run("ip link show eth0").contains("PROMISC"), strips_tags());
    for (line, promiscuous, strips) in [
        ("attach eth0", false, true),
        ("rule add tagged --vlan 5 --action drop", false, false),
        ("rule del tagged", false, true),
        ("attach eth0 --promiscuous --default cpu:one", true, false),
        ("detach eth0", false, true),
    ] {
        bed.ctl(line);
        assert_eq!(settings(), (promiscuous, strips), "{line}");
    }
    // Settings that the operator made before the attach survive the detach.
    run("ip link set eth0 promisc on");
    run("ethtool -K eth0 rxvlan off");
    bed.ctl("attach eth0 --promiscuous --default cpu:one");
    bed.ctl("detach eth0");
    assert_eq!(settings(), (true, false));
}

#[test]
fn cleanup_leaves_nothing() {
    let mut bed = Testbed::new(1, "");
    bed.ctl("attach eth0 --promiscuous");
    Ran::of(bed.command().arg("--cleanup")).ends(1, &["another xdpd"]);
    bed.daemon.stop();
    assert!(has_program("eth0"));

    for (flags, remembers) in [(&["--cleanup"][..], true), (&["--cleanup", "--purge"], false)] {
        Ran::of(bed.command().args(flags)).ok();
        assert!(!has_program("eth0") && !run("ip link show eth0").contains("PROMISC"));
        assert!(!Path::new("/sys/fs/bpf/xdpd").exists());
        bed.daemon.resume();
        assert_eq!(has_program("eth0"), remembers);
        bed.daemon.stop();
    }
}
