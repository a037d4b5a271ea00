//! Measures the cost of the packets for which the program looks up a socket in the kernel.

use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Program, run};

use crate::harness::driver::costs;
use crate::harness::subject::{Host, Subject};
use crate::inputs::policies::{ADMIT_ESTABLISHED, SYN_COOKIES};
use crate::inputs::workload::{Flow, Workload};
use crate::results::report::{Goal, Report};

const CONNECTIONS: usize = 256;
const SYN_INTERVAL: Duration = Duration::from_millis(100);

/// Compares xdpd with a minimal program. A test run looks sockets up in its caller's namespace, so
/// both programs find the sockets of `host`.
fn compare(report: &mut Report, work: &str, host: Host, baseline: &str, frames: &Workload) {
    let [ours, minimal] =
        costs([(&Subject::of_host(host), frames), (&Subject::minimal(baseline), frames)]);
    report.compare(work, "ns", &ours, ("a minimal program", &minimal), Goal::AtMost(1.3));
}

pub fn established(report: &mut Report) {
    let host = Host::start(1, "[interfaces.eth0]", &[]);
    let peer = &host.peers[0];
    let listener = TcpListener::bind((peer.address(1), 80)).unwrap();
    let connect = |_| {
        let client = peer.namespace.inside(|| TcpStream::connect((peer.address(1), 80))).unwrap();
        (client.local_addr().unwrap().port(), client, listener.accept().unwrap())
    };
    let connections: Vec<_> = (0..CONNECTIONS).map(connect).collect();
    host.daemon.reload(&format!("[interfaces.eth0]\ndefault = 'drop'\n{ADMIT_ESTABLISHED}"));
    let frames = Workload::flows(Program::PASS, |flow| {
        let sport = connections[flow.src as usize % CONNECTIONS].0;
        Flow { src: peer.address(2).into(), proto: TCP, sport, dport: 80, ..flow }
    });
    compare(report, "A segment of an established flow", host, "pass_connected", &frames);
}

/// Times the making of a SYN cookie. Each run leaves a SYN-ACK in the frame, and the driver patches
/// that into the next SYN.
pub fn cookie(report: &mut Report) {
    let host = Host::start(2, &format!("[interfaces.eth0]\n{SYN_COOKIES}"), &[]);
    run(&format!("ip route add default via {}", host.peers[0].address(2)));
    std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "0").unwrap();
    std::fs::write("/proc/sys/net/ipv4/conf/eth1/rp_filter", "0").unwrap();
    std::fs::write("/proc/sys/net/ipv4/tcp_syncookies", "2").unwrap();
    let _listener = TcpListener::bind((host.peers[0].address(1), 80)).unwrap();
    let syn = |flow| Flow { proto: TCP, dport: 80, flags: SYN, ..flow };
    let mss = Packet { proto: TCP, payload: vec![2, 4, 5, 180], ..Packet::default() };
    let mut frames = Workload { template: mss.bytes(), ..Workload::flows(Program::TX, syn) };
    frames.template[46] = 0x60;
    frames.template.resize(60, 0);
    let _trigger = SynAckTrigger::start(&host);
    compare(report, "A SYN cookie", host, "answer_syn", &frames);
}

/// Makes the kernel send a SYN-ACK out of eth0 ten times a second, for at most ten minutes.
///
/// xdpd models its cookies on the kernel's own SYN-ACKs, but a test run never passes a SYN to the
/// kernel. So this sends SYNs in through eth1, which has no program.
struct SynAckTrigger {
    _stops_when_dropped: mpsc::Sender<()>,
}

impl SynAckTrigger {
    fn start(host: &Host) -> Self {
        let (wire, dst) = (host.peers[1].wire(), host.peers[0].address(1).into());
        let udp = host.peers[1].udp(80).from("192.0.2.1");
        let syn = Packet { proto: TCP, flags: SYN, payload: Vec::new(), dst, ..udp }.bytes();
        let (sender, stop) = mpsc::channel();
        thread::spawn(move || {
            let is_needed = || stop.recv_timeout(SYN_INTERVAL) == Err(RecvTimeoutError::Timeout);
            (0..6000).take_while(|_| is_needed()).for_each(|_| wire.send([&syn]));
        });
        // Give the daemon time to read the routes.
        thread::sleep(10 * SYN_INTERVAL);
        Self { _stops_when_dropped: sender }
    }
}
