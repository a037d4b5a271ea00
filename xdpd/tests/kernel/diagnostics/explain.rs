//! `xdpctl explain` agrees with the attached program, and changes no counter or token bucket.

use std::fs::{self, File};
use std::time::Duration;

use pcap_file::pcap::{PcapPacket, PcapWriter};
use serde_json::{Value, json};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Ran, scaled, test_data};

use crate::support::testbed::Testbed;

const POLICY: &str = "
    rules = [
        { name = 'bad', src = '@bad', action = 'drop' },
        { name = 'web', proto = 'tcp', dport = 443, action = 'cpu:workers' },
        { name = 'out', dport = 7, action = 'forward:uplink' },
        { name = 'scarce', dport = 123, limit = { rate = '1/h', burst = 2 }, action = 'pass' },
    ]
    interfaces.eth0.default = 'drop'
    sets.bad.entries = ['192.0.2.0/24', '192.0.2.128/25', '2001:db8:bad::/48']
    pools.workers.cpus = '1'
    forwards.uplink.devices = ['eth1']";

fn write_pcap(bed: &Testbed, frames: impl IntoIterator<Item = Vec<u8>>) {
    let mut writer = PcapWriter::new(File::create(bed.path("in.pcap")).unwrap()).unwrap();
    for frame in frames {
        let packet = PcapPacket::new(Duration::ZERO, frame.len() as u32, frame).unwrap();
        writer.write_packet(&packet).unwrap();
    }
}

pub fn explain(bed: &Testbed, flags: &str) -> Vec<Value> {
    let ran = bed.ctl(&format!("explain -o json --interface eth0 {flags}"));
    ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn one_packet_gets_its_action_and_the_cause() {
    let bed = Testbed::new(2, POLICY);
    bed.ctl("block 203.0.113.0/24");
    let web =
        bed.ctl("explain -o json --interface eth0 --src 198.18.0.2 --proto tcp --dport 443").stdout;
    let expected = r#"{"frame":1,"action":"cpu:workers","reason":"rule","rule":"web","cpu":1}"#;
    assert_eq!(web.trim_end(), expected);
    let listed = |entry| json!({"action": "drop", "reason": "rule", "rule": "bad", "set": "bad", "entry": entry});
    for (flags, mut expected) in [
        ("--src 192.0.2.200", listed("192.0.2.128/25")),
        ("--src 2001:db8:bad::1 --vlan 5", listed("2001:db8:bad::/48")),
        (
            "--src 203.0.113.9 --tcp-flags syn --dport 443",
            json!({"action": "drop", "reason": "block", "set": "block", "entry": "203.0.113.0/24"}),
        ),
        (
            "--src 198.18.0.2 --dport 7",
            json!({"action": "forward:uplink", "reason": "rule", "rule": "out", "device": "eth1"}),
        ),
        ("--src 198.18.0.2 --dport 443", json!({"action": "drop", "reason": "default"})),
        ("--ether-type arp", json!({"action": "pass", "reason": "neighbors"})),
    ] {
        expected["frame"] = 1.into();
        assert_eq!(explain(&bed, flags), [expected], "{flags}");
    }
    let text = bed.ctl("explain --interface eth0 --src 192.0.2.1").stdout;
    assert!(text.contains("192.0.2.0/24 in @bad"), "{text}");
}

#[test]
fn no_counter_or_limiter_moves() {
    let bed = Testbed::new(2, POLICY);
    let scarce = bed.peers[0].udp(123).to("198.18.9.9", 123);
    let others = [7, 9].map(|port| bed.peers[0].udp(port).bytes());
    write_pcap(&bed, std::iter::repeat_n(scarce.bytes(), 10).chain(others));
    let before = bed.metrics().0;
    let answers = explain(&bed, "--pcap in.pcap");
    assert!(answers[..10].iter().all(|answer| answer["action"] == "pass"), "{answers:?}");
    assert_eq!(bed.metrics().0, before);

    bed.send(&scarce, 3);
    bed.expect("packets_total action=pass", 2);
    bed.expect("dropped_packets_total reason=limit", 1);
    let spent = json!({"frame": 1, "action": "drop", "reason": "limit", "rule": "scarce"});
    assert_eq!(explain(&bed, "--src 198.18.0.2 --dport 123"), [spent]);
}

#[test]
fn a_long_capture_is_explained_as_the_attached_program_decides() {
    let bed = Testbed::new(2, POLICY);
    let mut random = fastrand::Rng::with_seed(6);
    let mut frame = || {
        let source = ["192.0.2.1", "198.51.100.1", "2001:db8:bad::1", "2001:db8::2"];
        let mut frame = Packet::default()
            .from(source[random.usize(..4)])
            .with(|packet| {
                (packet.proto, packet.dport) =
                    [(6, 443), (17, 7), (17, 9), (1, 0)][random.usize(..4)];
                packet.payload = vec![0; [0, 100, 1400, 9000][random.usize(..4)]];
            })
            .bytes();
        if random.u8(..8) == 0 {
            frame.truncate(random.usize(14..50));
        }
        frame
    };
    let frames: Vec<_> = (0..scaled(5000, 300)).map(|_| frame()).collect();
    write_pcap(&bed, frames.clone());
    let (answers, program) = (explain(&bed, "--pcap in.pcap"), bed.program("eth0"));
    assert_eq!(answers.len(), frames.len());
    for (index, (answer, frame)) in answers.iter().zip(&frames).enumerate() {
        let action = answer["action"].as_str().unwrap();
        let verdict = ["aborted", "drop", "pass", "tx"].iter().position(|name| *name == action);
        assert_eq!(verdict.unwrap_or(4) as u32, program.verdict(frame), "{answer}");
        assert_eq!(answer["frame"], index + 1);
    }
}

#[test]
fn public_captures_are_read_whatever_their_format() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    write_pcap(&bed, [Packet::default().bytes()]);
    let public = test_data("pcaps").into_iter().flat_map(|dir| fs::read_dir(dir).unwrap());
    for path in public.map(|entry| entry.unwrap().path()).chain([bed.path("in.pcap")]) {
        let answers = explain(&bed, &format!("--pcap {}", path.display()));
        assert!(
            answers.iter().any(|answer| answer["reason"] == "default"),
            "{path:?}: {answers:?}"
        );
    }
}

#[test]
fn a_config_is_tried_with_its_lists_and_not_deployed() {
    let bed = Testbed::new(2, POLICY);
    fs::create_dir(bed.path("next")).unwrap();
    bed.lab.write("next/more.txt", "# a feed\n198.51.100.0/24\n");
    bed.lab
        .write("next/xdpd.toml", format!("version = 1\n{POLICY}\nsets.bad.files = ['more.txt']"));
    let from = |source| Packet::default().from(source).to("198.18.0.1", 7).bytes();
    write_pcap(&bed, ["198.18.0.2", "198.51.100.7", "192.0.2.1"].map(from));
    let revision = bed.json("status")["revision"].clone();

    let answers = explain(&bed, "--config next/xdpd.toml --pcap in.pcap");
    assert_eq!(
        answers.iter().map(|answer| answer["changed"] == true).collect::<Vec<_>>(),
        [false, true, false]
    );
    assert_eq!(answers[1]["entry"], "198.51.100.0/24");
    assert_eq!(answers[1]["running_action"], "forward:uplink");
    let text = bed.ctl("explain --interface eth0 --config next/xdpd.toml --pcap in.pcap").stdout;
    assert!(text.contains("udp 198.51.100.7:40000 > 198.18.0.1:7"), "{text}");
    assert!(!text.contains("192.0.2.1") && text.ends_with("; 1 would change\n"), "{text}");

    assert_eq!(bed.json("status")["revision"], revision);
    assert_eq!(bed.try_ctl("set test bad 198.51.100.7").status, 4);
}

#[test]
fn a_config_is_tried_before_anything_is_attached() {
    let bed = Testbed::new(2, "");
    bed.lab.write("next.toml", format!("version = 1\n{POLICY}"));
    let answer = &explain(&bed, "--config next.toml --src 198.18.0.2 --proto tcp --dport 443")[0];
    assert_eq!((&answer["cpu"], &answer["running_reason"]), (&json!(1), &json!("detached")));
}

#[test]
fn mistakes_are_named() {
    let bed = Testbed::new(2, POLICY);
    bed.lab.write("typo.toml", "version = 1\n[interfaces.eth0]\ndefualt = 'drop'\n");
    bed.lab.write("huge.toml", "#".repeat(5 << 20));
    bed.lab.write("listless.toml", "version = 1\nsets.bad.files = ['gone.txt']\n");
    for (flags, status, words) in [
        ("eth0", 2, "--pcap"),
        ("eth0 --pcap in.pcap --dport 1", 2, "cannot be used"),
        ("eth7 --dport 1", 1, "eth7"),
        ("eth0 --dport 70000", 1, "70000"),
        ("eth0 --src 192.0.2.1 --dst 2001:db8::1", 1, "famil"),
        ("eth0 --pcap typo.toml", 1, "neither pcap nor pcapng"),
        ("eth0 --dport 1 --config typo.toml", 1, "typo.toml: line 3"),
        ("eth0 --dport 1 --config listless.toml", 1, "gone.txt"),
        ("eth0 --dport 1 --config huge.toml", 1, "list files"),
    ] {
        bed.try_ctl(&format!("explain --interface {flags}")).ends(status, &[words]);
    }

    write_pcap(&bed, vec![Packet::default().bytes(); 2]);
    let whole = fs::read(bed.path("in.pcap")).unwrap();
    let cut = File::open(bed.lab.write("cut.pcap", &whole[..whole.len() - 1])).unwrap();
    let ran = Ran::of(bed.ctl_command("explain --interface eth0 --pcap -").stdin(cut));
    assert!(ran.ends(1, &["cut off after 1 frame"]).stdout.contains("198.18.0.2:40000"));
}
