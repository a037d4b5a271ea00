//! `xdpctl profile` reports the cost of programs and threads, and names any privilege that it
//! lacks.

use serde_json::Value;
use xdpd_lab::{binary, eventually, scaled};

use crate::support::testbed::Testbed;
use xdpd_lab::Background;

const POLICY: &str = "interfaces.eth0.default = 'cpu:first'\npools.first.cpus = '0'";

fn profile_under_traffic(bed: &Testbed) -> Value {
    let mut profile = Background::start(&mut bed.ctl_command("profile --seconds 2 -o json"));
    let (wire, frame) = (bed.wire(), bed.peers[0].udp(9).to("192.0.2.1", 9).bytes());
    eventually("the measurement ends", || {
        wire.repeat(&frame, 200);
        profile.child.try_wait().unwrap().is_some()
    });
    serde_json::from_str(&profile.finish().ok().stdout).unwrap()
}

/// Whether the daemon holds a `BPF_ENABLE_STATS` descriptor, which keeps the kernel's BPF
/// statistics on.
fn holds_statistics(bed: &Testbed) -> bool {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", bed.pid())).unwrap();
    let mut targets = descriptors.flatten().flat_map(|entry| entry.path().read_link());
    targets.any(|target| target.to_string_lossy().contains("bpf-stats"))
}

#[needs(idle_cpus)]
#[test]
fn programs_and_threads_have_a_cost() {
    let bed = Testbed::new(1, POLICY);
    // Turning the statistics on patches kernel code, which can crash QEMU if packets are running
    // that code. So a guest turns them on before the traffic starts.
    let set_in_a_guest = |value| {
        if scaled(false, true) {
            std::fs::write("/proc/sys/kernel/bpf_stats_enabled", value).unwrap();
        }
    };
    set_in_a_guest("1");
    let report = profile_under_traffic(&bed);
    set_in_a_guest("0");
    let (program, thread) = (&report["programs"][0], &report["threads"][0]);
    assert_eq!((&program["name"], &program["kind"]), (&"eth0".into(), &"xdp".into()));
    assert_eq!(program["id"], bed.interface("eth0")["program_id"]);
    let runs = program["runs"].as_u64().unwrap();
    assert!((1..=bed.metrics().sum("packets_total")).contains(&runs), "{report}");
    for cost in [&program["ns_per_run"], &program["share"], &thread["ns_per_packet"]] {
        assert!(cost.as_f64().unwrap() > 0.0, "{report}");
    }
    assert!(!holds_statistics(&bed));
    let text = bed.ctl("profile --seconds 1").stdout;
    assert!(text.contains("NS/RUN") && text.contains("tick accounting"), "{text}");
}

#[needs(idle_cpus)]
#[test]
fn the_statistics_go_off_when_the_client_dies() {
    let bed = Testbed::new(1, POLICY);
    let profile = Background::start(&mut bed.ctl_command("profile --seconds 300"));
    eventually("the statistics are on", || holds_statistics(&bed));
    drop(profile);
    eventually("the statistics are off", || !holds_statistics(&bed));
}

#[needs(idle_cpus)]
#[test]
fn without_privilege_it_says_what_it_lacks() {
    let mut bed = Testbed::stopped(1, POLICY);
    bed.override_file("/proc/sys/kernel/bpf_stats_enabled", "0\n");
    bed.daemon.launcher =
        vec!["setpriv".into(), "--bounding-set=-sys_admin".into(), binary("xdpd")];
    bed.daemon.resume();
    bed.try_ctl("profile --seconds 1").ends(1, &["CAP_SYS_ADMIN", "bpf_stats_enabled"]);
}
