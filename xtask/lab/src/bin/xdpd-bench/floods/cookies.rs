//! Sends a spoofed SYN flood at a listener, and counts the real clients that still connect.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Daemon, Lab, Peer, kernel_counter, pin_to_cpu, run};

use crate::harness::flood::{Flood, ROUND};
use crate::harness::nft;
use crate::inputs::policies::SYN_COOKIES;
use crate::results::figure::Figure;
use crate::results::report::{Report, isolated, row};

const CLIENTS: u64 = 300;
/// Just under the second after which a client would repeat its SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy)]
enum Responder {
    Kernel,
    Synproxy,
    Xdpd { mode: &'static str },
}

/// Returns the rate in thousands of SYNs a second, the percentage of SYNs that reached the IP
/// stack, and for CPUs 0 and 1 the percentage of clients that connected with their first SYN.
fn measure(responder: Responder) -> (Figure, f64, [f64; 2]) {
    let lab = Lab::enter();
    let peer = lab.peer(0);
    run(&format!("ip route add default via {}", peer.address(2)));
    let listener = TcpListener::bind((peer.address(1), 80)).unwrap();
    let _daemon = match responder {
        Responder::Kernel => None,
        Responder::Synproxy => {
            nft::synproxy();
            None
        }
        Responder::Xdpd { mode } => {
            Some(Daemon::start(&lab, &format!("[interfaces.eth0]\nmode = '{mode}'\n{SYN_COOKIES}")))
        }
    };
    let syn = Packet { proto: TCP, flags: SYN, payload: Vec::new(), ..peer.udp(80) };
    let mut flood = Flood::spoofed(&peer, &syn);
    let rate = flood.top_rate();
    let reached = kernel_counter("IpInReceives") as f64 / flood.sent as f64;
    let answers = peer.namespace.inside(|| kernel_counter("IpInReceives"));
    assert!(answers * 10 >= flood.sent * 9, "{answers} of {} SYNs were answered", flood.sent);
    let admitted = |cpu| {
        thread::scope(|scope| {
            let (peer, listener) = (&peer, &listener);
            let clients = scope.spawn(move || connect_all(peer, listener, cpu));
            // Flood until the clients finish, for at most 3000 rounds.
            let rounds = (0..3000).take_while(|_| !clients.is_finished());
            rounds.for_each(|_| _ = flood.send(ROUND, None));
            100.0 * clients.join().unwrap() as f64 / CLIENTS as f64
        })
    };
    (rate, 100.0 * reached, [0, 1].map(admitted))
}

/// Returns how many clients connect in time and get a byte through to the server.
fn connect_all(peer: &Peer, listener: &TcpListener, cpu: usize) -> usize {
    let server = SocketAddr::from((peer.address(1), 80));
    let connect = |_: &u64| {
        let Ok(mut client) = TcpStream::connect_timeout(&server, CONNECT_TIMEOUT) else {
            return false;
        };
        client.write_all(b"?").unwrap();
        listener.accept().unwrap().0.read_exact(&mut [0]).is_ok()
    };
    peer.namespace.inside(|| {
        pin_to_cpu(cpu);
        (0..CLIENTS).filter(connect).count()
    })
}

pub fn syn_flood(report: &mut Report) {
    let results = [
        ("The kernel's own cookies", Responder::Kernel),
        ("nftables' synproxy", Responder::Synproxy),
        ("xdpd, native", Responder::Xdpd { mode: "native" }),
        ("xdpd, generic", Responder::Xdpd { mode: "generic" }),
    ]
    .map(|(name, responder)| (name, isolated(|| measure(responder))));
    for (name, (rate, reached, [near, far])) in &results {
        report.add(
            "cookies",
            &[
                "Answered by",
                "kpps",
                "÷ the kernel's",
                "% that reach the stack",
                "% of clients in at once",
                "from the other CPU",
            ],
            row![
                *name,
                *rate,
                rate.over(&results[0].1.0),
                format!("{reached:.2}"),
                format!("{near:.1}"),
                format!("{far:.1}")
            ],
        );
    }
}
