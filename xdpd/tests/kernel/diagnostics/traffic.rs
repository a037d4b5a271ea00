//! `xdpctl traffic`, and the sampler that it shares with `top`.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, Instant};

use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};
use serde_json::Value;
use xdpd_lab::attack::{Aim, CAPTURES, Flood};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Program, Ran, binary};

use crate::guard::{REFLECTION, until_stopped, victim};
use crate::support::testbed::Testbed;
use xdpd_lab::Background;

/// Runs the commands that `xdpctl traffic` suggests, by pasting the end of its output into a shell.
fn run_suggestions(daemon: &Daemon, output: &str) {
    let commands = output.split_once("what stands out:\n").unwrap_or_else(|| panic!("{output}")).1;
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", commands]).env("XDPD_SOCKET", daemon.path("xdpd.sock"));
    Ran::of(shell.env("PATH", binary("xdpctl").parent().unwrap())).ok();
}

fn row<'a>(report: &'a Value, field: &str, value: &str) -> &'a Value {
    let rows = report["breakdowns"]
        .as_array()
        .unwrap()
        .iter()
        .find(|breakdown| breakdown["field"] == field);
    let row = rows.and_then(|breakdown| {
        breakdown["rows"].as_array()?.iter().find(|row| row["value"] == value)
    });
    &row.unwrap_or_else(|| panic!("no {field} {value} in {report}"))["volume"]
}

#[needs(host_tools)]
#[test]
fn a_live_flood_is_described_and_the_pasted_rules_stop_it() {
    let mut victim = victim("exclude = ['192.0.2.0/24', '2001:db8:1::/48']");
    let (daemon, start) = (&victim.daemon, Instant::now());
    let top = Background::start(&mut daemon.ctl_command("top --interval 500ms"));
    victim.during(&Flood::named(REFLECTION), || {
        top.says(" attack=eth0 ");
        top.says(" traffic=sport value=1900 ");
        run_suggestions(daemon, &daemon.ctl("traffic --seconds 1").stdout);
        until_stopped(&victim, REFLECTION);
        assert!(daemon.ctl("rule list").stdout.contains("!192.0.2.0/24"));
        let report = daemon.json("traffic --seconds 1 --action drop");
        assert_eq!(row(&report, "sport", "1900"), &report["total"]);
        assert_eq!(report["suggestions"], Value::Array(Vec::new()));
    });
    victim.clients.stop();
    assert!(victim.clients.tally(start).harm() <= 1.0);
}

#[needs(host_tools)]
#[test]
fn the_estimates_agree_with_the_counters_and_no_program_is_loaded() {
    let bed = Testbed::confined(
        1,
        "interfaces.eth0 = {}\nrules = [{ name = 'noise', dport = 1, action = 'drop' }]",
    );
    let ids = || bed.loaded_programs().iter().map(|program| program.id()).collect::<Vec<_>>();
    let (before, wire) = (ids(), bed.wire());
    let from = |host: u8| {
        bed.peers[0]
            .udp(1 + u16::from(host.is_multiple_of(4)))
            .from(&format!("203.0.113.{host}"))
            .bytes()
    };
    let frames: Vec<_> = (0..=255).map(from).collect();
    let reader = Background::start(&mut bed.ctl_command("-o json traffic --seconds 3"));
    let top = Background::start(&mut bed.ctl_command("top --interval 200ms"));
    top.says(" total ");
    assert_eq!(ids(), before);
    // A sudden burst, so that the sampler has no time to adapt its rate.
    wire.send(frames.iter().cycle().take(256 * 400));
    let report: Value = serde_json::from_str(&reader.finish().ok().stdout).unwrap();
    let sources = row(&report, "src", "203.0.113.0/24");
    for (key, sent) in [("passed_packets", 64.0 * 400.0), ("dropped_packets", 192.0 * 400.0)] {
        assert!((0.8..1.2).contains(&(sources[key].as_f64().unwrap() / sent)), "{key}: {report}");
    }
    drop(top);
    assert_eq!(ids(), before);
    bed.try_ctl("traffic --interface eth9").ends(1, &["eth9"]);
}

fn write_capture(bed: &Testbed, frames: &[Vec<u8>]) {
    let mut file = PcapWriter::new(File::create(bed.path("flood.pcap")).unwrap()).unwrap();
    for frame in frames {
        file.write_packet(&PcapPacket::new(Duration::ZERO, frame.len() as u32, frame).unwrap())
            .unwrap();
    }
}

#[needs(host_tools)]
#[test]
fn the_rules_for_a_capture_catch_the_share_that_they_promise() {
    let bed = Testbed::new(1, "");
    for (name, stand_in) in CAPTURES.into_iter().zip(["SYN-ACKs", REFLECTION, "Later fragments"]) {
        bed.ctl("reset");
        bed.ctl("attach eth0");
        let Flood(frames) =
            Flood::captured(name, Aim::ClosedPorts).unwrap_or_else(|| Flood::named(stand_in));
        write_capture(&bed, &frames);
        let report = bed.json("traffic --pcap flood.pcap");
        let promised: u64 = report["suggestions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|suggestion| suggestion["packets"].as_u64().unwrap())
            .sum();
        run_suggestions(&bed, &bed.ctl("traffic --pcap flood.pcap").stdout);
        let program = bed.program("eth0");
        let caught =
            frames.iter().filter(|frame| program.verdict(frame) == Program::DROP).count() as u64;
        assert!(
            caught * 10 >= frames.len() as u64 * 9 && caught.abs_diff(promised) * 50 <= caught,
            "{name}: {caught} of {}: {report}",
            frames.len()
        );
        assert!(bed.passes(&Packet::default()));
    }
    bed.ctl("reset");
    let part = |offset| Packet {
        fragment: Some((offset, true)),
        payload: vec![0; 64],
        ..Packet::default()
    };
    // There are too few first fragments to suggest a rule, so no rule may drop the later fragments
    // either.
    write_capture(&bed, &(0..150).map(|number| part(number % 15 * 9).bytes()).collect::<Vec<_>>());
    assert!(bed.ctl("traffic --pcap flood.pcap").stdout.contains("Nothing stands out"));
    bed.try_ctl("traffic --pcap xdpd.toml").ends(1, &["xdpd.toml", "pcap"]);
}

#[needs(host_tools)]
#[test]
fn the_rule_for_a_capture_of_headers_drops_the_whole_packets() {
    const HEADERS_ONLY: &[u8] = include_bytes!("samples/headers-only.pcap");
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    bed.lab.write("headers.pcap", HEADERS_ONLY);
    let mut reader = PcapReader::new(HEADERS_ONLY).unwrap();
    let mut flood = Vec::new();
    while let Some(record) = reader.next_raw_packet() {
        let record = record.unwrap();
        let mut frame = record.data.to_vec();
        frame.resize(record.orig_len as usize, b'x');
        flood.push(frame);
    }
    let dropped = || {
        let program = bed.program("eth0");
        flood.iter().filter(|frame| program.verdict(frame) == Program::DROP).count()
    };
    assert_eq!(dropped(), 0);
    run_suggestions(&bed, &bed.ctl("traffic --pcap headers.pcap").stdout);
    assert_eq!(dropped(), 200);
    assert!(bed.passes(&Packet::default()));

    // In IPv6, the same snap length cuts off the whole UDP header.
    let frame = Packet::default().from("2001:db8::7").bytes();
    let mut file = PcapWriter::new(File::create(bed.path("ipv6.pcap")).unwrap()).unwrap();
    let record = PcapPacket::new(Duration::ZERO, frame.len() as u32, &frame[..54]).unwrap();
    file.write_packet(&record).unwrap();
    bed.try_ctl("traffic --pcap ipv6.pcap").ends(1, &["1 frame left out", "tcpdump -s 128"]);
}

#[needs(host_tools)]
#[test]
fn every_command_reads_a_capture_to_its_end_or_exits_with_1() {
    let bed = Testbed::new(1, "interfaces.eth0 = {}");
    for sample in ["mixed-links.pcapng", "latin1-comment.pcapng"] {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../xdpctl/src/pcap/samples");
        let whole = std::fs::read(format!("{folder}/{sample}")).unwrap();
        bed.lab.write("whole", &whole);
        bed.lab.write("cut", &whole[..whole.len() - 10]);
        assert_eq!(bed.json("traffic --pcap whole")["samples"], 100);
        assert!(bed.ctl("explain --pcap whole").stdout.contains("100 frames: 100 pass"));

        let cause = ["cut off after 99 frames"];
        let report = bed.try_ctl("-o json traffic --pcap cut").ends(1, &cause).stdout;
        assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["samples"], 99);
        bed.try_ctl("explain --pcap cut").ends(1, &cause);
    }
}
