//! Provokes each finding of `xdpctl doctor`, and checks that the suggested fix works.

use std::fs;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use serde_json::Value;
use xdpd_lab::{Namespace, Ran, binary, eventually, run, scaled};

use crate::support::probe::is_linux_6_1;
use crate::support::testbed::{TIMEOUT, Testbed, defer_napi};

const GUARDED: &str = "interfaces.eth0 = {}";
const FORWARDING: &str = "interfaces.eth0.default = 'forward:out'\nforwards.out.devices = ['eth1']";
const STEERING: &str = "interfaces.eth0.default = 'cpu:first'\npools.first.cpus = '0'";

/// Runs `xdpctl doctor` as if in an SSH session to port 2222, and checks its exit status.
fn findings(bed: &Testbed) -> Vec<Value> {
    let mut doctor = bed.ctl_command("doctor -o json");
    let ran = Ran::of(doctor.env("SSH_CONNECTION", "198.18.0.2 50000 198.18.0.1 2222"));
    let diagnosis: Value = serde_json::from_str(&ran.stdout).unwrap();
    let findings = diagnosis["findings"].as_array().unwrap_or_else(|| panic!("{ran:?}"));
    assert_eq!(
        ran.status,
        i32::from(findings.iter().any(|finding| finding["severity"] == "problem"))
    );
    findings.clone()
}

/// Checks the severity of the worst finding for `check`, and returns its suggested fix.
#[track_caller]
pub fn assert_finding(bed: &Testbed, check: &str, severity: &str) -> String {
    let findings = findings(bed);
    let worst = findings.iter().find(|finding| finding["check"] == check);
    let worst = worst.unwrap_or_else(|| panic!("no {check} in {findings:?}"));
    assert_eq!(worst["severity"], severity, "{worst}");
    assert_eq!(worst["fix"] == "", severity == "ok", "{worst}");
    worst["fix"].as_str().unwrap().into()
}

fn run_in_shell(bed: &Testbed, fix: &str) -> Ran {
    let (bin, path) = (binary("xdpctl"), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.env("PATH", format!("{}:{path}", bin.parent().unwrap().display()));
    Ran::of(shell.args(["-c", fix]).env("XDPD_SOCKET", bed.path("xdpd.sock")))
}

#[track_caller]
fn assert_fix_works(bed: &Testbed, check: &str, severity: &str) {
    run_in_shell(bed, &assert_finding(bed, check, severity)).ok();
    assert_finding(bed, check, "ok");
}

/// Mounts a tmpfs with only these files over `dir`, in this test's mount namespace.
fn override_folder(dir: &str, files: &[(&str, &str)]) {
    mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    for (name, text) in files {
        let path = Path::new(dir).join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

/// A testbed with a veth pair, eth0 and `far`, whose ends are both in the daemon's namespace.
fn local_pair(config: &str) -> Testbed {
    let mut bed = Testbed::stopped(0, config);
    run("ip link add eth0 type veth peer name far");
    run("ip link set eth0 up");
    run("ip link set far up");
    eventually("the link is up", || run("ip link show eth0").contains("state UP"));
    bed.daemon.resume();
    bed
}

#[test]
fn a_sound_host_is_healthy_and_left_alone() {
    let bed = Testbed::new(2, FORWARDING);
    let state = || (bed.json("status"), bed.metrics().0, run("ethtool -k eth0"), run("ip link"));
    let before = state();
    let findings = findings(&bed);
    assert!(findings.iter().all(|finding| finding["severity"] == "ok"), "{findings:#?}");
    assert!(bed.ctl("doctor eth0").stdout.ends_with("0 problems, 0 warnings\n"));
    assert!(bed.ctl("doctor eth1").stdout.contains("fix:  xdpctl attach eth1"));
    bed.try_ctl("doctor eth7").ends(1, &["eth7"]);
    assert_eq!(state(), before);
}

#[test]
fn an_unfit_host() {
    let bed = Testbed::new(1, GUARDED);
    override_folder("/sys/kernel/btf", &[]);
    override_folder("/proc/sys/net/core", &[("bpf_jit_enable", "0\n")]);
    bed.configure("nonsense");
    bed.try_ctl("reload").ends(1, &[]);
    override_folder("/sys/fs/bpf", &[]);
    for check in ["btf", "jit", "bpffs", "config"] {
        assert_finding(&bed, check, "problem");
    }
}

#[test]
fn a_kernel_is_judged_by_its_features_and_not_by_its_number() {
    let bed = Testbed::new(1, GUARDED);
    bed.override_file("/proc/sys/kernel/osrelease", "5.14.0-503.el9.x86_64\n");
    assert_finding(&bed, "kernel", "ok");
}

#[test]
fn tracepoints_that_are_not_counted() {
    let mut bed = Testbed::stopped(1, GUARDED);
    override_folder("/sys/kernel/btf", &[]);
    bed.daemon.resume();
    assert_finding(&bed, "tracepoints", "warning");
}

#[test]
fn a_missing_interface() {
    assert_finding(&Testbed::new(0, GUARDED), "attached", "problem");
}

#[test]
fn generic_mode_by_choice() {
    let bed = Testbed::new(1, "interfaces.eth0.mode = 'generic'");
    bed.ctl("attach eth0 --neighbors drop --promiscuous --block=false --batching 1500us");
    let before = bed.ctl("export").stdout;
    assert_fix_works(&bed, "generic-mode", "warning");
    // The fix has changed the mode, and has neither lost an override nor added one.
    assert_eq!(bed.ctl("export").stdout, before.replace("generic", "auto"));
}

#[test]
fn a_fallback_to_generic_mode_stays_guarded_when_the_fix_cannot_work() {
    let mut bed = Testbed::stopped(0, GUARDED);
    // A veth needs a receive queue for each queue of its peer to run natively.
    run("ip link add eth0 mtu 9000 numrxqueues 1 numtxqueues 1 type veth \
         peer name far numrxqueues 4 numtxqueues 4");
    let elsewhere = Namespace::create();
    run(&format!("ip link set far netns {}", elsewhere.path()));
    bed.daemon.resume();
    // The doctor must not blame the large MTU.
    assert_finding(&bed, "mtu", "ok");
    run_in_shell(&bed, &assert_finding(&bed, "generic-mode", "warning"));
    assert_eq!(bed.interface("eth0")["attached"], true);
}

#[test]
fn a_fallback_to_generic_mode_is_cured_by_the_drivers_own_remedy() {
    let mut bed = Testbed::stopped(0, GUARDED);
    run(
        "ip link add eth0 numrxqueues 1 numtxqueues 1 type veth peer name far numrxqueues 4 numtxqueues 4",
    );
    bed.daemon.resume();
    assert!(assert_finding(&bed, "generic-mode", "warning").starts_with("ethtool -L far tx 1 && "));
    assert_fix_works(&bed, "generic-mode", "warning");
}

#[test]
fn a_bridge_is_not_told_to_attach_again_whatever_its_mtu() {
    let bed = Testbed::new(1, "");
    run("ip link set eth0 mtu 9000");
    run("ip link add name br0 up type bridge");
    run("ip link set eth0 master br0");
    bed.try_ctl("attach br0 --mode native").ends(1, &["the NICs below it"]);
    bed.ctl("attach br0");
    let fix = assert_finding(&bed, "generic-mode", "warning");
    assert_eq!(run_in_shell(&bed, &fix).ok().stdout.trim(), "/sys/class/net/br0/lower_eth0");
}

#[test]
fn an_egress_that_is_too_narrow_down_or_gone() {
    let bed = Testbed::new(2, FORWARDING);
    run("ip link set eth1 mtu 1400");
    assert_fix_works(&bed, "mtu", "problem");
    run("ip link set eth1 down");
    run_in_shell(&bed, &assert_finding(&bed, "egress", "problem")).ok();
    bed.peers[1].wait_until_up();
    assert_finding(&bed, "egress", "ok");
    run("ip link del eth1");
    assert_finding(&bed, "egress", "problem");
}

#[test]
fn an_egress_that_cannot_take_xdp_frames() {
    let bed = local_pair("");
    let _ingress = bed.lab.peer(1);
    bed.reload("interfaces.eth1.default = 'forward:out'\nforwards.out.devices = ['eth0']");
    if !is_linux_6_1() {
        assert_fix_works(&bed, "egress", "problem");
    }
    assert_finding(&bed, "egress", "ok");
}

#[test]
fn offloads_that_hide_tags_or_spoil_checksums() {
    let bed =
        local_pair(&format!("rules = [{{ name = 'tag', vlan = 5, action = 'drop' }}]\n{STEERING}"));
    assert_fix_works(&bed, "checksum-offload", "problem");
    assert_fix_works(&bed, "vlan-offload", "warning");
    run("ethtool -K eth0 rxvlan on");
    assert_fix_works(&bed, "vlan-offload", "problem");
}

#[test]
fn pool_cpus_that_serve_interrupts_or_are_far_from_the_nic() {
    for (check, local) in [("interrupt-cpus", "0-1"), ("numa", "1")] {
        let bed = Testbed::new(1, STEERING);
        let own = |file| fs::read_to_string(format!("/sys/class/net/eth0/{file}")).unwrap();
        let (index, address) = (own("ifindex"), own("address"));
        let nic = [
            ("ifindex", &*index),
            ("address", &address),
            ("device/local_cpulist", local),
            ("device/msi_irqs/40", "msix"),
        ];
        override_folder("/sys/class/net/eth0", &nic);
        override_folder("/proc/irq", &[("40/effective_affinity_list", "0")]);
        assert_fix_works(&bed, check, "warning");
    }
}

#[test]
fn a_pool_cpu_that_is_offline() {
    let mut bed = Testbed::stopped(1, &STEERING.replace("'0'", "'0-1'"));
    bed.override_file("/sys/devices/system/cpu/online", "0\n");
    bed.daemon.resume();
    assert_fix_works(&bed, "offline-cpus", "warning");
}

#[test]
fn a_queue_that_overflows() {
    let bed = Testbed::new(1, &format!("{STEERING}\npools.first.queue_size = 4"));
    // The cpumap thread cannot run while its CPU processes a NAPI batch, so the queue overflows.
    defer_napi("eth0", 0);
    let count = scaled(20_000, 2000);
    bed.send(&bed.peers[0].udp(9).to("192.0.2.1", 9), count);
    bed.expect("packets_total", count as u64);
    bed.expect_balance();
    run_in_shell(&bed, &assert_finding(&bed, "queue-overflow", "problem")).ok();
    // The earlier loss is remembered, but is no longer a problem.
    assert_finding(&bed, "queue-overflow", "warning");
}

#[test]
fn bulks_of_one() {
    let bed = Testbed::new(1, STEERING);
    let (wire, frame) = (bed.wire(), bed.peers[0].udp(9).to("192.0.2.1", 9).bytes());
    let arrivals = xdpd_lab::Wire::open("eth0").listening();
    for _ in 0..1100 {
        wire.send([&frame]);
        arrivals.receive(TIMEOUT).unwrap();
    }
    assert_fix_works(&bed, "bulk-size", "warning");
}

#[test]
fn a_policy_that_cuts_off_an_ssh_session() {
    for (port, is_ipv6) in [(22, false), (2222, true)] {
        let bed = Testbed::new(1, "");
        let peer = &bed.peers[0];
        peer.enable_ipv6();
        let address = |host| -> IpAddr {
            if is_ipv6 { peer.address6(host).into() } else { peer.address(host).into() }
        };
        let listener = TcpListener::bind(("::", port)).unwrap();
        let _client = peer.namespace.inside(|| TcpStream::connect((address(1), port))).unwrap();
        let _session = listener.accept().unwrap();
        bed.ctl("attach eth0");
        assert_finding(&bed, "ssh", "ok");

        bed.ctl(&format!("block {}", address(2)));
        assert_fix_works(&bed, "ssh", "problem");
        let rule = "rules = [{ name = 'no-tcp', proto = 'tcp', action = 'drop' }]";
        // This policy keeps the open session, but blocks the next login.
        let only_replies = "interfaces.eth0.default = 'drop'
            rules = [{ name = 'replies', state = 'established', action = 'pass' }]";
        for config in [rule, "interfaces.eth0.default = 'drop'", only_replies] {
            bed.ctl("reset");
            bed.reload(config);
            bed.ctl("attach eth0");
            assert_fix_works(&bed, "ssh", "problem");
        }
    }
}
