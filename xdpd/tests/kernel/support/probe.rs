//! Checks what happens to a packet, and reads the daemon's status.

use std::net::UdpSocket;
use std::time::Duration;

use xdpd_lab::frame::Packet;
use xdpd_lab::{Daemon, Program, Wire, run};

/// The source of marker packets. No test drops it.
const MARKER_SOURCE: &str = "198.19.255.254";

/// Whether a UDP packet reaches a socket in the lab. A marker packet, which always passes, is sent
/// after it, so that a drop is detected without a timeout.
pub fn arrives(wire: &Wire, packet: &Packet) -> bool {
    let socket = UdpSocket::bind(("0.0.0.0", packet.dport)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    wire.send([packet.bytes(), packet.clone().from(MARKER_SOURCE).bytes()]);
    let mut buffer = [0; 16384];
    let (length, source) = socket.recv_from(&mut buffer).expect("not even the marker arrived");
    assert_eq!(buffer[..length], packet.payload);
    let has_arrived = source.ip() == packet.src;
    if has_arrived {
        socket.recv(&mut buffer).expect("the marker did not arrive");
    }
    has_arrived
}

/// The id of the XDP program on a device. Asks the kernel, so it also works while the daemon is
/// down.
pub fn program_id(device: &str) -> Option<u32> {
    let links: serde_json::Value =
        serde_json::from_str(&run(&format!("ip -json link show dev {device}"))).unwrap();
    links[0]["xdp"]["prog"]["id"].as_u64().map(|id| id as u32)
}

/// Whether the program on a device drops a source.
pub fn drops(device: &str, source: &str) -> bool {
    let program = program_id(device).and_then(Program::by_id).expect("no program is attached");
    program.verdict(&Packet::default().from(source).bytes()) == Program::DROP
}

pub fn revision(daemon: &Daemon) -> u64 {
    daemon.json("status")["revision"].as_u64().unwrap()
}

/// What makes the daemon degraded; empty if it is not.
pub fn problems(daemon: &Daemon) -> String {
    let status = daemon.json("status");
    let problems = status["problems"].as_array().unwrap();
    assert_eq!(status["degraded"], !problems.is_empty());
    problems.iter().map(|problem| problem.as_str().unwrap()).collect::<Vec<_>>().join("\n")
}

pub fn is_member(daemon: &Daemon, set: &str, address: &str) -> bool {
    let ran = daemon.try_ctl(&format!("set test {set} {address}"));
    assert!(matches!(ran.status, 0 | 4), "{ran:?}");
    ran.status == 0
}

/// Before Linux 6.3, the kernel does not tell what a device can do with XDP, and has no IPv4 BIG TCP.
pub fn is_linux_6_1() -> bool {
    std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.")
}
