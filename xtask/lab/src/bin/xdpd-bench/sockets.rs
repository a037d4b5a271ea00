//! The cost of the packets for which the program asks the kernel's sockets.

use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Program, run};

use crate::cookies;
use crate::driver::costs;
use crate::report::{Goal, Report};
use crate::subject::{Host, Subject};
use crate::workload::{Flow, Workload};

const CONNECTIONS: usize = 256;
const REMINDER_PAUSE: Duration = Duration::from_millis(100);
pub const ADMIT_ESTABLISHED: &str =
    "[[rules]]\nname = 'replies'\nstate = 'established'\naction = 'pass'\n";

/// A test run looks for sockets in its caller's namespace, so the baseline finds those of the host.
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

/// The frame stays the answer to the SYN before, which the driver turns into the next one.
pub fn cookie(report: &mut Report) {
    let host = Host::start(2, &format!("[interfaces.eth0]\n{}", cookies::RULE), &[]);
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
    let _reminder = Reminder::start(&host);
    compare(report, "A SYN cookie", host, "answer_syn", &frames);
}

/// Makes the kernel send a SYN-ACK out of eth0 ten times a second, for at most ten minutes. Cookies copy
/// those, and a test run hands the kernel no SYN. So these come in by eth1, which has no program.
struct Reminder {
    _stops_when_dropped: mpsc::Sender<()>,
}

impl Reminder {
    fn start(host: &Host) -> Self {
        let (wire, dst) = (host.peers[1].wire(), host.peers[0].address(1).into());
        let udp = host.peers[1].udp(80).from("192.0.2.1");
        let syn = Packet { proto: TCP, flags: SYN, payload: Vec::new(), dst, ..udp }.bytes();
        let (sender, stop) = mpsc::channel();
        thread::spawn(move || {
            let is_needed = || stop.recv_timeout(REMINDER_PAUSE) == Err(RecvTimeoutError::Timeout);
            (0..6000).take_while(|_| is_needed()).for_each(|_| wire.send([&syn]));
        });
        // The daemon reads the routes first.
        thread::sleep(10 * REMINDER_PAUSE);
        Self { _stops_when_dropped: sender }
    }
}
