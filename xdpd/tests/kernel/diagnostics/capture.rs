//! `xdpctl capture` copies what was asked for, and leaves nothing behind.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{Block, PcapNgReader};
use xdpd_lab::{eventually, pin_to_cpu, scaled};

use crate::support::testbed::{MODES, Testbed};
use xdpd_lab::Background;

pub const DROPPED: u16 = 1;
pub const STEERED: u16 = 2;
pub const PASSED: u16 = 3;

pub fn testbed(mode: &str) -> Testbed {
    let config = format!(
        "rules = [
            {{ name = 'noise', dport = {DROPPED}, action = 'drop' }},
            {{ name = 'steer', dport = {STEERED}, action = 'cpu:first' }},
        ]
        interfaces = {{ eth0.mode = '{mode}', eth1 = {{}} }}
        pools.first.cpus = '0'"
    );
    // Send from one CPU, since sampling and the order of packets are per CPU.
    let bed = Testbed::new(2, &config);
    pin_to_cpu(0);
    bed
}

/// A UDP frame to an address that the host does not have, so that nothing answers.
pub fn frame(bed: &Testbed, port: u16) -> Vec<u8> {
    bed.peers[0].udp(port).to("192.0.2.1", port).bytes()
}

pub fn capture(bed: &Testbed, flags: &str) -> Background {
    let capture = Background::piped(&mut bed.ctl_command(&format!("capture -i eth0 {flags}")));
    capture.says("capturing on eth0");
    capture
}

fn packets(input: impl Read) -> impl Iterator<Item = EnhancedPacketBlock<'static>> {
    let blocks = PcapNgReader::new(input).unwrap().into_iter();
    blocks.map(Result::unwrap).filter_map(Block::into_enhanced_packet)
}

fn comments(bed: &Testbed, file: &str) -> Vec<String> {
    let comment = |packet: EnhancedPacketBlock| match &packet.options[..] {
        [EnhancedPacketOption::Common(CommonOption::Comment(text))] => {
            text.replace(" rx_cpu=0", "")
        }
        other => panic!("{other:?}"),
    };
    packets(File::open(bed.path(file)).unwrap()).map(comment).collect()
}

/// Whether the program that copies packets is loaded.
fn is_observing(bed: &Testbed) -> bool {
    bed.loaded_programs().iter().any(|program| program.name_as_str() == Some("xdpd_observe"))
}

#[test]
fn captures_at_once_each_get_their_own_packets() {
    for mode in MODES {
        let bed = testbed(mode);
        let captures = [
            capture(&bed, "--count 3 -w all"),
            capture(&bed, "--count 2 --action drop,pass -w some"),
            capture(&bed, "--count 1 --rule steer -w rule"),
        ];
        bed.peers[1].wire().send([frame(&bed, DROPPED)]);
        let frames = [DROPPED, STEERED, PASSED].map(|port| frame(&bed, port));
        bed.wire().send(&frames);
        for capture in captures {
            capture.finish().ends(0, &["captured, 0 skipped"]);
        }
        let dropped = "verdict=drop reason=rule rule=noise";
        let steered = "verdict=redirect target=cpu rule=steer";
        assert_eq!(comments(&bed, "all"), [dropped, steered, "verdict=pass"]);
        assert_eq!(comments(&bed, "some"), [dropped, "verdict=pass"]);
        assert_eq!(comments(&bed, "rule"), [steered]);
        let copies =
            packets(File::open(bed.path("all")).unwrap()).map(|packet| packet.data.to_vec());
        assert_eq!(copies.collect::<Vec<_>>(), frames);
        bed.expect("packets_total interface=eth0", 3);
    }
}

#[test]
fn only_its_owner_may_read_a_capture_file() {
    let bed = testbed("native");
    let mode = |name| fs::metadata(bed.path(name)).unwrap().permissions().mode() & 0o777;
    bed.lab.write("old", vec![b'x'; 10_000]);
    nix::unistd::mkfifo(&bed.path("pipe"), nix::sys::stat::Mode::empty()).unwrap();
    for name in ["old", "pipe"] {
        fs::set_permissions(bed.path(name), Permissions::from_mode(0o664)).unwrap();
    }
    let _reader = File::options().read(true).write(true).open(bed.path("pipe")).unwrap();
    let names = ["new", "old", "pipe"];
    let captures = names.map(|name| capture(&bed, &format!("--count 1 -w {name}")));
    assert_eq!(names.map(mode), [0o600, 0o600, 0o664]);
    bed.wire().send([frame(&bed, PASSED)]);
    for capture in captures {
        capture.finish().ok();
    }
    assert_eq!(comments(&bed, "old"), ["verdict=pass"]);
}

#[test]
fn packets_are_sampled_cut_and_timed() {
    let bed = testbed("native");
    let capture = capture(&bed, "--sample 10 --snap-length 38 --count 5 -w out");
    let numbered = |number| bed.peers[0].udp(DROPPED).with(|packet| packet.sport = number).bytes();
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let start = now();
    bed.wire().send((1..=50).map(numbered));
    capture.finish().ok();
    let copies: Vec<_> = packets(File::open(bed.path("out")).unwrap()).collect();
    assert_eq!(copies.len(), 5);
    for (copy, number) in copies.iter().zip([10, 20, 30, 40, 50]) {
        assert_eq!((&*copy.data, copy.original_len), (&numbered(number)[..38], 60));
        assert!((start - 1..=now() + 1).contains(&copy.timestamp.as_secs()));
    }
}

#[test]
fn however_the_client_ends_the_program_is_as_before() {
    let bed = testbed("native");
    let policy = bed.policy_program().id();
    for signal in [Some(Signal::SIGINT), Some(Signal::SIGTERM), Some(Signal::SIGKILL), None] {
        let mut capture = capture(&bed, "-w -");
        assert!(is_observing(&bed) && bed.policy_program().id() == policy);
        bed.wire().send([frame(&bed, DROPPED)]);
        // The packet comes through the pipe while the capture still runs.
        let mut copies = packets(capture.child.stdout.take().unwrap());
        assert_eq!(copies.next().unwrap().data, frame(&bed, DROPPED));
        match signal {
            Some(signal) => {
                capture.signal(signal);
                assert_eq!(copies.count(), 0);
            }
            None => drop(copies),
        }
        if signal != Some(Signal::SIGKILL) {
            capture.finish().ends(0, &["1 packet captured, 0 skipped"]);
        }
        eventually("the capture is off", || !is_observing(&bed));
    }
}

#[test]
fn a_stalled_reader_costs_copies_that_are_counted_and_no_packet() {
    let (bed, count) = (testbed("native"), scaled(60_000, 30_000));
    let mut capture = capture(&bed, "-w -");
    let large = bed.peers[0].udp(DROPPED).with(|packet| packet.payload = vec![0; 1400]);
    bed.send(&large, count);
    bed.expect("packets_total action=drop", count as u64);

    // Send markers until one comes out of the pipe. By then, every earlier packet has been copied
    // or counted as skipped.
    let (pipe, marker) = (capture.child.stdout.take().unwrap(), frame(&bed, PASSED));
    let (is_through, wire) = (std::sync::OnceLock::new(), bed.wire());
    let (copied, markers) = std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let copies = packets(pipe)
                .inspect(|packet| _ = (packet.data == marker).then(|| is_through.set(())));
            copies.filter(|packet| packet.data != marker).count()
        });
        let mut markers = 0;
        xdpd_lab::within(crate::support::testbed::TIMEOUT, || {
            wire.send([&marker]);
            markers += 1;
            is_through.get().is_some()
        });
        capture.signal(Signal::SIGINT);
        (reader.join().unwrap(), markers)
    });
    let report = capture.finish().ends(0, &["raise --sample"]).stderr;
    let skipped = report.split_once(" skipped").unwrap().0.rsplit(' ').next().unwrap();
    let accounted = copied + skipped.parse::<usize>().unwrap();
    assert!((count..count + markers).contains(&accounted), "{copied} copied; {report}");
}

#[test]
fn a_capture_outlasts_a_policy_change_but_not_the_daemon() {
    let mut bed = testbed("native");
    let capture = capture(&bed, "-w out");
    bed.ctl(&format!("rule add late --dport {PASSED} --action drop"));
    bed.wire().send([frame(&bed, PASSED)]);
    let is_in_file =
        || String::from_utf8_lossy(&fs::read(bed.path("out")).unwrap()).contains("late");
    eventually("the packet is in the file", is_in_file);
    bed.ctl("rule del late");
    bed.daemon.kill();
    capture.finish().ends(3, &["1 packet captured"]);
    assert_eq!(comments(&bed, "out"), ["verdict=drop reason=rule rule=late"]);
    bed.daemon.resume();
    assert!(!is_observing(&bed));
}

#[test]
fn a_mistake_is_named_and_spares_the_file() {
    let bed = testbed("native");
    let earlier = bed.lab.write("out", "earlier");
    bed.try_ctl("capture -i eth7 -w out").ends(1, &["eth7"]);
    bed.try_ctl("capture -i eth0 --rule nosie -w out").ends(1, &["nosie"]);
    bed.try_ctl("capture -i eth0 --action dorp -w out").ends(2, &["dorp"]);
    bed.try_ctl("capture -i eth0 -o json -w out").ends(2, &["JSON"]);
    bed.try_ctl("capture -i eth0 -w no/out").ends(1, &["no/out"]);
    bed.try_ctl("capture -i eth0 -w /dev/full").ends(1, &["No space"]);
    assert_eq!(fs::read(earlier).unwrap(), b"earlier");
}
