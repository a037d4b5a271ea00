//! The export of sFlow, with the collector from Debian's nfdump.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Ran, binary, eventually};

use crate::support::testbed::Testbed;
use xdpd_lab::Background;

const POLICY: &str = "
    interfaces.eth0 = {}
    rules = [{ name = 'noise', dport = 1, action = 'drop' }]
    sflow = { collector = '127.0.0.1', sample = 20 }";

#[needs(host_tools)]
#[test]
fn a_collector_reads_the_flows_and_their_sizes() {
    let bed = Testbed::confined(1, POLICY);
    let status = || bed.try_ctl("status").stdout;
    let is_refused = || {
        (
            bed.send(&bed.peers[0].udp(2), 200),
            status().contains("cannot send sFlow to 127.0.0.1:6343"),
        )
            .1
    };
    eventually("the missing collector is reported", is_refused);

    fs::create_dir(bed.path("flows")).unwrap();
    let mut collector = Command::new(binary("debian/nfdump-sflow/usr/bin/sfcapd"));
    let collector =
        Background::start(collector.args(["-E", "-b", "127.0.0.1", "-w"]).arg(bed.path("flows")));
    eventually("the collector is found", || !is_refused());

    let dropped =
        Packet { sport: 123, payload: vec![0; 501], ..bed.peers[0].udp(1).from("203.0.113.9") };
    let tagged = Packet {
        proto: TCP,
        flags: SYN,
        tags: vec![(0x8100, 7)],
        ..bed.peers[0].udp(80).from("2001:db8::9")
    };
    let (wire, frames) = (bed.wire(), [dropped.bytes(), dropped.bytes(), tagged.bytes()]);
    for _ in 0..100 {
        wire.send(frames.iter().cycle().take(300));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let last = bed.peers[0].udp(2).from("192.0.2.77");
    eventually("all has arrived", || {
        (bed.send(&last, 100), collector.output().contains("192.0.2.77")).1
    });
    collector.signal(Signal::SIGTERM);
    collector.finish();

    let sum = |filter: &str| {
        let mut nfdump = Command::new(binary("debian/nfdump/usr/bin/nfdump"));
        nfdump
            .args(["-q", "-N", "-A", "proto", "-o", "fmt:%pkt %byt", "-R"])
            .arg(bed.path("flows"));
        let sums = Ran::of(nfdump.arg(filter)).ok().stdout;
        sums.split_whitespace().map(|number| number.parse().expect(&sums)).collect::<Vec<f64>>()
    };
    let index = fs::read_to_string("/sys/class/net/eth0/ifindex").unwrap();
    for (filter, sent, frame) in [
        ("src ip 203.0.113.9 and proto udp and src port 123 and dst port 1", 20_000.0, &frames[0]),
        ("src ip 2001:db8::9 and proto tcp and flags S and dst port 80", 10_000.0, &frames[2]),
    ] {
        let [packets, bytes] = sum(&format!("in if {} and {filter}", index.trim()))[..] else {
            panic!("{filter}")
        };
        assert!((0.75..1.25).contains(&(packets / sent)), "{packets} packets of {filter}");
        assert_eq!(bytes / packets, frame.len() as f64 + 4.0);
    }
}
