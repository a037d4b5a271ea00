//! tcpdump and tshark can read xdpctl's captures, and xdpctl can read tcpdump's.

use std::process::Command;

use xdpd_lab::{run, try_run};

use crate::diagnostics::capture::{DROPPED, PASSED, STEERED, capture, frame, testbed};
use crate::diagnostics::explain::explain;
use xdpd_lab::Background;

#[needs(host_tools)]
#[test]
fn tcpdump_and_tshark_read_a_file_and_explain_agrees_with_it() {
    let bed = testbed("native");
    let capture = capture(&bed, "--count 2 --snap-length 42 -w out.pcapng");
    bed.wire().send([DROPPED, STEERED].map(|port| frame(&bed, port)));
    capture.finish().ok();
    let file = bed.path("out.pcapng").display().to_string();
    let dump = run(&format!("tcpdump -nr {file}"));
    assert!(dump.contains("198.18.0.2.40000 > 192.0.2.1.1: UDP, length 18"), "{dump}");
    let fields = run(&format!("tshark -nr {file} -T fields -e udp.dstport -e frame.comment"));
    let expected = "1\tverdict=drop reason=rule rule=noise rx_cpu=0\n\
                    2\tverdict=redirect target=cpu rule=steer rx_cpu=0\n";
    assert_eq!(fields, expected);
    let answers = explain(&bed, "--pcap out.pcapng");
    assert_eq!(
        answers.iter().map(|answer| &answer["rule"]).collect::<Vec<_>>(),
        ["noise", "steer"]
    );
    bed.try_ctl("explain -i eth0 --pcap out.pcapng").ends(0, &["2 frames cut short"]);
}

#[needs(host_tools)]
#[test]
fn they_read_a_pipe_and_the_capture_ends_with_them() {
    let bed = testbed("native");
    for reader in ["tcpdump", "tshark"] {
        let mut capture = capture(&bed, "-w -");
        let pipe = capture.child.stdout.take().unwrap();
        let reader = Background::start(Command::new(reader).args(["-c1", "-nr", "-"]).stdin(pipe));
        // Send two frames, since tshark reads one record ahead.
        bed.wire().repeat(&frame(&bed, DROPPED), 2);
        assert!(reader.finish().ok().stdout.contains("192.0.2.1"));
        capture.finish().ok();
    }
}

#[needs(host_tools)]
#[test]
fn the_cooked_captures_of_tcpdump_are_explained() {
    let bed = testbed("native");
    bed.ctl("rule add seen --src 198.18.0.2 --src-mac 02:00:00:00:00:02 --action pass");
    for form in ["LINUX_SLL", "LINUX_SLL2"] {
        let mut tcpdump = Command::new("tcpdump");
        tcpdump.args(["-Zroot", "--immediate-mode", "-c2", "-i", "any", "-y", form, "-w"]);
        let tcpdump = Background::start(tcpdump.arg(bed.path("any.pcap")).arg("udp"));
        tcpdump.says("listening on any");
        xdpd_lab::Wire::open("eth1").send([frame(&bed, PASSED)]);
        bed.wire().send([frame(&bed, PASSED)]);
        tcpdump.finish().ok();
        let answers = explain(&bed, "--pcap any.pcap");
        assert_eq!(answers.len(), 1);
        assert_eq!((&answers[0]["frame"], &answers[0]["rule"]), (&2.into(), &"seen".into()));
        bed.try_ctl("explain -i eth0 --pcap any.pcap").ends(0, &["1 frame skipped as outgoing"]);
    }
    let [from, to] = ["any.pcap", "wifi.pcap"].map(|name| bed.path(name).display().to_string());
    try_run(&format!("editcap -T ieee-802-11 {from} {to}")).ok();
    bed.try_ctl("explain -i eth0 --pcap wifi.pcap").ends(1, &["IEEE802_11"]);
}
