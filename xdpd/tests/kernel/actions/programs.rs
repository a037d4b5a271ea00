//! The action `program:NAME`, which shares an interface with another XDP program.

use std::fs;
use std::os::unix::fs::chown;

use aya::Ebpf;
use aya::programs::{SchedClassifier, Xdp};
use xdpd_lab::{Program, Ran, binary, eventually};

use crate::diagnostics::doctor::assert_finding;
use crate::support::probe::{arrives, problems};
use crate::support::testbed::{MODES, TIMEOUT, Testbed};

pub const FOLDER: &str = "/sys/fs/bpf/xdpd/programs";

pub fn baselines() -> Ebpf {
    Ebpf::load_file(binary("baselines.bpf.o")).unwrap()
}

/// Loads a baseline program and pins it as `name`, atomically replacing any earlier pin. Returns
/// the program's id.
pub fn pin(program: &str, name: &str) -> u32 {
    let mut object = baselines();
    let program: &mut Xdp = object.program_mut(program).unwrap().try_into().unwrap();
    program.load().unwrap();
    program.pin("/sys/fs/bpf/draft").unwrap();
    fs::rename("/sys/fs/bpf/draft", format!("{FOLDER}/{name}")).unwrap();
    program.info().unwrap().id()
}

#[also_on(arm64)]
#[test]
fn what_the_filter_lets_through_goes_on_to_the_other_program() {
    for mode in MODES {
        let config = format!(
            "interfaces.eth0.mode = '{mode}'\nsets.block.entries = ['192.0.2.1']
            rules = [{{ name = 'web', dport = 80, action = 'program:lb.v1' }}]"
        );
        let mut bed = Testbed::new(1, &config);
        let (wire, web) = (bed.wire().listening(), bed.peers[0].udp(80));
        assert!(arrives(&wire, &web));
        bed.expect("redirect_fallbacks_total target=program", 2);
        assert!(problems(&bed).contains("nothing is pinned at /sys/fs/bpf/xdpd/programs/lb:v1"));
        assert_finding(&bed, "program", "problem");

        let id = pin("tx_frags", "lb:v1");
        eventually("the program is taken up", || problems(&bed).is_empty());
        // IP options send the first frame through the full parser. The second takes the fast path.
        let sent = [web.clone().with(|packet| packet.options = 1).bytes(), web.bytes()];
        let comes_back = || {
            wire.send([web.clone().from("192.0.2.1").bytes()].iter().chain(&sent));
            sent.iter().for_each(|frame| assert_eq!(wire.receive(TIMEOUT).as_ref(), Some(frame)));
        };
        comes_back();
        bed.daemon.kill();
        comes_back();
        bed.daemon.resume();
        comes_back();
        bed.expect("packets_total action=program", 6);
        bed.expect("bytes_total action=program", 3 * (64 + 60));
        bed.expect("dropped_packets_total reason=block", 3);
        assert!(bed.ctl("explain --interface eth0 --dport 80").stdout.contains("program:lb.v1"));
        assert!(bed.ctl("export").stdout.contains(r#"action = "program:lb.v1""#));

        let mut capture = bed
            .ctl_command("capture --interface eth0 --action program --count 1 -w taken")
            .spawn()
            .unwrap();
        eventually("a packet is captured on its way", || {
            comes_back();
            capture.try_wait().unwrap().is_some()
        });
        assert!(capture.wait().unwrap().success());

        fs::remove_file(format!("{FOLDER}/lb:v1")).unwrap();
        eventually("the program is let go", || Program::by_id(id).is_none());
        assert!(arrives(&wire, &web));
    }
}

#[test]
fn no_packet_misses_the_program_while_it_is_replaced() {
    let mut bed = Testbed::stopped(1, "interfaces.eth0.default = 'program:lb'");
    fs::create_dir_all(FOLDER).unwrap();
    let mut id = pin("tx_frags", "lb");
    bed.daemon.resume();
    let (program, frame) = (bed.program("eth0"), bed.peers[0].udp(9).bytes());
    for _ in 0..2 {
        let old = std::mem::replace(&mut id, pin("tx_frags", "lb"));
        eventually("the old program is let go", || {
            assert_eq!(program.run(&frame, 10_000).0, Program::TX);
            Program::by_id(old).is_none()
        });
    }
    bed.expect("packets_total action=pass", 0);

    // `--cleanup` must leave the other program's pin alone.
    bed.daemon.stop();
    Ran::of(bed.command().arg("--cleanup")).ok();
    assert!(Program::by_id(id).is_some());
}

#[test]
fn a_program_that_does_not_fit_is_refused_with_what_to_change() {
    let mut bed = Testbed::stopped(1, "[interfaces.eth0]");
    // As under systemd, the daemon may not open other users' files.
    let bounds = "--bounding-set=-dac_override,-dac_read_search";
    bed.daemon.launcher = vec!["setpriv".into(), bounds.into(), binary("xdpd")];
    bed.daemon.resume();
    pin("pass", "single");
    pin("tx_frags", "locked");
    chown(format!("{FOLDER}/locked"), Some(65534), Some(65534)).unwrap();
    fs::create_dir(format!("{FOLDER}/folder")).unwrap();
    let mut object = baselines();
    object.map("CPUS").unwrap().pin(format!("{FOLDER}/map")).unwrap();
    let tc: &mut SchedClassifier = object.program_mut("parse_skb").unwrap().try_into().unwrap();
    tc.load().unwrap();
    tc.pin(format!("{FOLDER}/tc")).unwrap();
    fs::hard_link("/sys/fs/bpf/xdpd/entry-1/link-0", format!("{FOLDER}/own")).unwrap();

    let before = bed.ctl("export").stdout;
    for (name, advice) in [
        ("single", "SEC(\"xdp.frags\")"),
        ("locked", "chown"),
        ("folder", "is a folder"),
        ("map", "pin the program itself"),
        ("tc", "not an XDP program"),
        ("own", "would loop"),
        ("../x", "not a valid name"),
    ] {
        bed.try_ctl(&format!("rule add r --action program:{name}")).ends(1, &[advice]);
    }
    let refusal = bed.try_ctl("rule add r --action program:single").stderr;
    assert!(!refusal.contains("attach type"), "{refusal}");
    assert_eq!((bed.ctl("export").stdout, problems(&bed)), (before, String::new()));

    // An unsuitable program that is pinned after the rule was added is reported, and blocks no
    // other change.
    bed.ctl("rule add r --action program:later").ends(0, &["nothing is pinned"]);
    pin("pass", "later");
    eventually("the status says so", || problems(&bed).contains("multi-buffer"));
    bed.ctl("rule add other --dport 1 --action drop");
    assert!(bed.passes(&bed.peers[0].udp(9)));
}
