//! Loads many combinations of features. The verifier checks only the code that a policy switches
//! on, so one combination can fail where another passes.

use std::process::Stdio;
use std::time::Duration;

use aya::maps::MapInfo;
use aya::programs::{ProgramInfo, loaded_programs};
use pcap_file::pcap::{PcapPacket, PcapWriter};
use xdpd_lab::{Daemon, Lab, eventually, scaled};

use crate::lifecycle::no_gap::resources::PINS;

/// The most instructions that the verifier may process. The kernel allows a million; the rest is
/// headroom for new features.
const VERIFIER_BUDGET: u64 = 350_000;

const TARGETS: &str = r#"
[sets.some]
entries = ["10.0.0.0/8", "2001:db8:1::/48"]
[pools.flow]
cpus = "0-1"
[pools.source]
cpus = "0-1"
balance = "src"
[pools.turns]
cpus = "0-1"
balance = "round-robin"
[pools.adaptive]
cpus = "0-1"
balance = "adaptive"
[pools.outer]
cpus = "0-1"
tunnels = false
[forwards.all]
devices = ["eth1", "eth2"]
balance = "broadcast"
[forwards.tagged]
devices = "eth1"
push_vlan = 5
[pools.one]
cpus = "0"
[forwards.out]
devices = ["eth1", "eth2"]
"#;
const RESERVED: &str = "[pools.reserved]\ncpus = '0-1'\nreserve = 8\noverflow = 'spill'\n";

/// Names and rule keys. Each rule turns on one feature switch, or one group of them.
const FEATURES: &[(&str, &str)] = &[
    ("proto", "proto = 'udp'"),
    ("ports", "sport = 1\ndport = 2"),
    ("src4", "src = '192.0.2.1'"),
    ("src6", "src = '2001:db8::1'"),
    ("dst", "dst = ['192.0.2.1', '2001:db8::1']"),
    ("src-set", "src = '@some'"),
    ("dst-set", "dst = '@some'"),
    ("macs", "src_mac = '02:00:00:00:00:01'\ndst_mac = '02:00:00:00:00:02'"),
    ("link", "rx_queue = 0\nvlan = 5\nether_type = 'ipv4'"),
    ("ip", "length = '0-100'\nhop_limit = 5\ndscp = 46\nfragment = false"),
    ("flags", "tcp_flags = 'syn'\ntcp_window = 0"),
    ("icmp", "proto = 'icmp'\nicmp_type = 8\nicmp_code = 0"),
    ("limit", "limit = { rate = '1/s' }"),
    ("source-limit", "limit = { rate = '1mbit', per = 'src' }"),
    (
        "limits",
        "limit = [{ rate = '1/s', per = 'src' }, { rate = '2/s' }, { rate = '3/s', per = 'src', prefix4 = 24 }, { rate = '9mbit' }]",
    ),
    ("tx", "action = 'tx'"),
    ("flow", "action = 'cpu:flow'"),
    ("source", "action = 'cpu:source'"),
    ("turns", "action = 'cpu:turns'"),
    ("one", "action = 'cpu:one'"),
    ("reserve", "action = 'cpu:reserved'\npriority = true"),
    ("forward", "action = 'forward:out'"),
    ("adaptive", "action = 'cpu:adaptive'"),
    ("outer", "action = 'cpu:outer'"),
    ("broadcast", "action = 'forward:all'"),
    ("rewrite", "action = 'forward:tagged'"),
    ("route", "action = 'route'"),
    ("xsk", "action = 'xsk'"),
    ("program", "action = 'program:other'"),
    ("state", "state = ['established', 'related']"),
    ("payload", "payload = ['0:ffffffff,4:54', '!8:00/0f']"),
    (
        "exceptions",
        "src = ['10.0.0.0/8', '!@some']\ndst = ['@some', '!10.0.0.1', '!2001:db8:1::1']",
    ),
    ("known", "known = false\ntrickle = true\naction = 'drop'"),
    ("challenge", "action = 'challenge'"),
    ("truncate", "limit = { rate = '1/s', per = 'src', over = 'challenge' }"),
    ("shed", "limit = { rate = '1/s', over = 'shed' }"),
    ("not-set", "src = '!@some'"),
    ("continue", "action = 'continue'\nlog = true"),
    ("reject", "action = 'reject'"),
    ("cookies", "syncookies = true"),
    (
        "ban",
        "limit = [{ rate = '3/10min', per = 'src', ban = '1h' }, { rate = '9/s', per = 'dst' }]",
    ),
    ("mark", "mark = 1"),
];

fn policy(features: &[&(&str, &str)], filler: usize, interface: &str) -> String {
    let rules = features.iter().map(|(name, keys)| {
        let action = if keys.contains("action") { "" } else { "action = 'pass'" };
        format!("[[rules]]\nname = '{name}'\n{keys}\n{action}\n")
    });
    let filler =
        (0..filler).map(|n| format!("[[rules]]\nname = 'r{n}'\ndport = {n}\naction = 'drop'\n"));
    // Add this pool only when needed: it makes every pool that shares its CPUs count queued
    // packets.
    let reserved = features.iter().find(|feature| feature.0 == "reserve").map_or("", |_| RESERVED);
    let rules: String = filler.chain(rules).collect();
    format!("[interfaces.eth0]\n{interface}\n{TARGETS}{reserved}{rules}")
}

fn rig() -> (Lab, Daemon, Vec<xdpd_lab::Peer>) {
    let lab = Lab::enter();
    let peers = (0..3).map(|number| lab.peer(number)).collect();
    let daemon = Daemon::start(&lab, "");
    (lab, daemon, peers)
}

fn features(daemon: &Daemon) -> Vec<&'static (&'static str, &'static str)> {
    let marks = crate::actions::handover::allows_marks(daemon);
    FEATURES.iter().filter(|(name, _)| marks || *name != "mark").collect()
}

fn load(daemon: &Daemon, what: &str, config: &str) {
    daemon.reload(config);
    let interface = daemon.interface("eth0");
    let walked = interface["verified_instructions"].as_u64().unwrap();
    println!("{what}: {} instructions, {walked} verified", interface["instructions"]);
    assert!((1..VERIFIER_BUDGET).contains(&walked), "{what} took {walked} instructions to verify");
}

/// The loaded programs that use one of this daemon's pinned maps.
fn own_programs() -> Vec<ProgramInfo> {
    let maps = ["entry-1/contexts", "ledger-1/cpus", "ledger-1/events", "flows-1/table"];
    let maps = maps.map(|pin| MapInfo::from_pin(format!("{PINS}/{pin}")).unwrap().id());
    let is_own = |program: &ProgramInfo| {
        program.map_ids().ok().flatten().is_some_and(|ids| ids.iter().any(|id| maps.contains(id)))
    };
    loaded_programs().flatten().filter(is_own).collect()
}

#[also_on(linux_6_1, arm64)]
#[test]
fn all_switches_on() {
    let (_lab, daemon, peers) = rig();
    let all = features(&daemon);
    daemon.ctl("block 203.0.113.9 2001:db8:bad::/48");
    let interface = "default = 'cpu:flow'\nmalformed = 'forward:out'\nneighbors = 'cpu:source'\n\
        [guard]\nmode = 'report'";
    for filler in [0, 100, 16_384 - all.len()] {
        load(&daemon, &format!("all and {filler} rules"), &policy(&all, filler, interface));
    }
    // Load both kinds of observing program: one for `explain`, and one for `capture`.
    let filter = "--src 198.18.0.0/15,!@some --dst !@some --dport 9 --length 0-999 --payload 0:00 --state none";
    let mut capture =
        daemon.ctl_command(&format!("capture --count 1 -w packets {filter}")).spawn().unwrap();
    let mut explain = daemon.ctl_command("explain --interface eth0 --pcap -");
    let mut explain = explain.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut frames = PcapWriter::new(explain.stdin.take().unwrap()).unwrap();
    let frame = peers[0].udp(9).bytes();
    // Write enough frames for xdpctl to send a batch, which loads the program for `explain`.
    for _ in 0..5000 {
        frames
            .write_packet(&PcapPacket::new(Duration::ZERO, frame.len() as u32, &frame).unwrap())
            .unwrap();
    }
    let names = || {
        own_programs()
            .iter()
            .filter_map(|program| program.name_as_str().map(String::from))
            .collect::<Vec<_>>()
    };
    eventually("all the programs are loaded", || {
        let count = |name: &str| names().iter().filter(|loaded| *loaded == name).count();
        [
            "xdpd",
            "xdpd_plain",
            "xdpd_portless",
            "xdpd_sample",
            "xdpd_observe",
            "xdpd_reply",
            "xdpd_egress",
            "xdpd_forwarded",
        ]
        .map(count)
            == [1; 8]
            && ["xdpd_general", "xdpd_inspect"].map(count) == [2; 2]
    });
    for program in own_programs() {
        let (name, walked) =
            (program.name_as_str().unwrap(), program.verified_instruction_count().unwrap());
        println!("{name}: {walked} verified");
        assert!(
            (1..=VERIFIER_BUDGET).contains(&walked.into()),
            "{name} took {walked} instructions to verify"
        );
    }
    drop(frames);
    eventually("a packet is captured", || {
        peers[0].wire().send([&frame]);
        capture.try_wait().unwrap().is_some()
    });
    assert!(capture.wait().unwrap().success() && explain.wait().unwrap().success());
    daemon.ctl("detach eth0");
    daemon.ctl("attach eth0 --mode generic");
    assert_eq!(daemon.interface("eth0")["mode"], "generic");
}

#[test]
fn each_switch_alone() {
    let (_lab, daemon, _peers) = rig();
    load(&daemon, "nothing", &policy(&[], 0, "neighbors = 'drop'"));
    for feature in features(&daemon) {
        load(&daemon, feature.0, &policy(&[feature], 0, ""));
    }
    load(&daemon, "guard", &policy(&[], 0, "[guard]\nmode = 'report'"));
    daemon.ctl("block 203.0.113.9");
    load(&daemon, "block", &policy(&[], 0, "default = 'cpu:flow'"));
}

#[also_on(linux_6_1)]
#[test]
fn random_mixes_of_switches() {
    let (_lab, daemon, _peers) = rig();
    let (all, mut random) = (features(&daemon), fastrand::Rng::with_seed(1));
    for round in 0..scaled(24, 8) {
        let share = random.f32();
        let chosen: Vec<_> = all.iter().copied().filter(|_| random.f32() < share).collect();
        daemon.ctl(if round % 3 == 0 { "block 203.0.113.9" } else { "unblock 203.0.113.9" });
        let interface = format!("neighbors = '{}'", if random.bool() { "pass" } else { "drop" });
        load(&daemon, &format!("mix {round}"), &policy(&chosen, round % 2 * 200, &interface));
    }
}

/// Limits the number of loaded instructions, which is exact where timings are noisy. This also
/// shows that unused features are removed from the program.
#[also_on(linux_6_1, arm64)]
#[test]
fn common_policies_stay_within_their_budgets() {
    let (_lab, daemon, _peers) = rig();
    let feature = |name| FEATURES.iter().find(|feature| feature.0 == name).unwrap();
    let budgets: [(&[&str], usize, u64); 7] = [
        (&[], 0, 700),
        (&["proto", "ports"], 0, 910),
        (&["src-set"], 0, 890),
        (&["outer"], 0, 1120),
        (&["flow"], 0, 2750),
        (&["forward"], 0, 2750),
        (&["proto", "ports", "src4", "dst"], 1000, 1750),
    ];
    for (names, filler, budget) in budgets {
        load(
            &daemon,
            &names.join("+"),
            &policy(&names.iter().copied().map(feature).collect::<Vec<_>>(), filler, ""),
        );
        let instructions = daemon.interface("eth0")["instructions"].as_u64().unwrap();
        assert!(
            (1..=budget).contains(&instructions),
            "{names:?} takes {instructions} instructions"
        );
    }
}
