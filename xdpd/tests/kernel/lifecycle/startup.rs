//! What the daemon needs to start, and how it reads its config.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Lab, Ran, binary, run};

use crate::lifecycle::no_gap::resources::PINS;
use crate::support::probe::{arrives, problems};
use crate::support::testbed::Testbed;

pub const NEEDED: [&str; 3] = ["bpf", "net_admin", "perfmon"];

pub fn with_only<'a>(capabilities: impl IntoIterator<Item = &'a str>) -> Vec<PathBuf> {
    let kept: String = capabilities.into_iter().map(|name| format!(",+{name}")).collect();
    let bounds = format!("--bounding-set=-all{kept}");
    vec!["setpriv".into(), "--inh-caps=-all".into(), bounds.into(), binary("xdpd")]
}

#[test]
fn a_missing_capability_is_named() {
    let mut bed = Testbed::stopped(0, "");
    for missing in NEEDED {
        bed.daemon.launcher = with_only(NEEDED.into_iter().filter(|&name| name != missing));
        Ran::of(&mut bed.command()).ends(1, &[&format!("lacks CAP_{};", missing.to_uppercase())]);
    }
}

#[test]
fn three_capabilities_are_enough() {
    let mut bed = Testbed::stopped(2, "pools.one.cpus = '0'\nforwards.out.devices = ['eth1']");
    bed.daemon.launcher = with_only(NEEDED);
    bed.daemon.resume();
    let status = fs::read_to_string(format!("/proc/{}/status", bed.pid())).unwrap();
    assert!(status.contains("CapEff:\t000000c000001000"), "{status}");
    bed.ctl("attach eth0 --default cpu:one --promiscuous");
    bed.ctl("rule add out --dport 1 --limit 1000/s --per src --action forward:out");
    bed.ctl("block 203.0.113.9");
    bed.daemon.stop();
    bed.daemon.resume();
    bed.ctl("block 203.0.113.8");

    let to = |port| Packet::default().to("192.0.2.1", port);
    [to(1), to(2), to(2).from("203.0.113.8")].iter().for_each(|packet| bed.send(packet, 5));
    for metric in ["devmap_sent", "cpumap_processed", "dropped"] {
        bed.expect(&format!("{metric}_packets_total"), 5);
    }
    bed.expect("tracepoint_attached", 6);
    bed.expect("degraded", 0);
    bed.daemon.stop();
    Ran::of(bed.command().arg("--cleanup")).ok();
    assert!(!run("ip link show eth0").contains("xdp"));
}

#[test]
fn bpffs_is_mounted_if_that_is_allowed() {
    let mut bed = Testbed::stopped(1, "interfaces.eth0.default = 'drop'");
    nix::mount::umount("/sys/fs/bpf").unwrap();
    let launcher = std::mem::replace(&mut bed.daemon.launcher, with_only(NEEDED));
    Ran::of(&mut bed.command()).ends(1, &["mount -t bpf bpf /sys/fs/bpf"]);
    bed.daemon.launcher = launcher;
    bed.daemon.resume();
    bed.daemon.kill();
    assert!(run("ip link show eth0").contains("xdp"), "only a pin could have kept it");
}

#[test]
fn a_second_daemon_is_locked_out() {
    let bed = Testbed::new(1, "interfaces.eth0.default = 'drop'");
    let second = |flag: &str, path: PathBuf| {
        let mut command = bed.command();
        command.args(["--metrics-addr", "off", "--state-dir"]).arg(bed.path("other"));
        Ran::of(command.arg(flag).arg(path))
    };
    second("--pin-dir", "/sys/fs/bpf/other".into()).ends(1, &["another xdpd", "xdpd.sock"]);
    second("--socket", bed.path("other.sock")).ends(1, &["another xdpd", "/sys/fs/bpf/xdpd"]);
    assert!(!bed.passes(&Packet::default()));
    assert_eq!(fs::metadata(bed.path("xdpd.sock")).unwrap().permissions().mode() & 0o777, 0o660);
}

#[test]
fn a_hangup_reloads_and_a_bad_file_changes_nothing() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    bed.configure("interfaces.eth0 = {}\nsets.block.entries = ['203.0.113.9']");
    bed.signal(Signal::SIGHUP);
    bed.expect("set_entries set=block", 1);
    bed.configure("interfaces.eth0.default = 'explode'");
    bed.signal(Signal::SIGHUP);
    bed.expect("config_last_reload_successful", 0);
    bed.drops_only(&["203.0.113.9"], &["203.0.113.8"]);
    bed.reload("interfaces.eth0 = {}");
    bed.expect("config_last_reload_successful", 1);
    bed.drops_only(&[], &["203.0.113.9"]);
}

#[test]
fn a_bad_config_is_refused_by_file_line_and_cause() {
    let bed = Testbed::new(1, "interfaces.eth0.default = 'drop'");
    // The expected line numbers count the `version` line that `configure` adds.
    for (config, line, cause) in [
        ("[interfaces.eth0]\ndefualt = 'pass'", 3, "defualt"),
        ("[interfaces.eth0]\n\nmode = 'fast'", 4, "fast"),
        ("[interfaces.eth0]\ndefault = 'cpu:nobody'", 3, "nobody"),
        ("[interfaces.eth0\n", 2, "]"),
        ("[sets.a]\nentries = [\n'10.0.0.1',\n'10.0.0.256',\n]", 5, "10.0.0.256"),
        ("[pools.a]\ncpus = '0'\nqueue_size = 99999", 4, "16384"),
        ("[[rules]]\nname = 'a'\naction = 'drop'\ndport = 65536", 5, "65536"),
        ("[[rules]]\nname = 'a'\naction = 'drop'\nsrc = '@nobody'", 5, "nobody"),
        ("[[rules]]\nname = 'a'\naction = 'drop'\nicmp_type = 8", 5, "proto"),
        ("[[rules]]\nname = 'a'\naction = 'pass'\nlimit = { rate = 'fast' }", 5, "fast"),
    ] {
        bed.configure(config);
        let words = ["xdpd.toml", &format!("line {line}"), cause];
        bed.try_ctl("reload").ends(1, &words);
        Ran::of(bed.command().arg("--check")).ends(1, &words);
    }
    bed.configure("sets.a.files = ['absent.txt']");
    bed.try_ctl("reload").ends(1, &["set a", "absent.txt", "No such file"]);
    assert!(!bed.passes(&Packet::default()));
}

#[test]
fn checking_needs_no_privileges() {
    let bed = Testbed::stopped(0, "interfaces.eth0 = {}\nsets.block.files = ['list']");
    fs::set_permissions(bed.lab.dir(), Permissions::from_mode(0o755)).unwrap();
    // Copy xdpd, since other users may have no access to the build folder.
    fs::copy(binary("xdpd"), bed.path("xdpd")).unwrap();
    let check = |list: &str| {
        bed.lab.write("list", list);
        let mut command = Command::new("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(bed.path("xdpd"));
        Ran::of(command.args(["--check", "--config"]).arg(bed.path("xdpd.toml")))
    };
    check("192.0.2.1\n").ok();
    check("192.0.2.1\n192.0.2.300\n").ends(1, &["list", "line 2"]);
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
