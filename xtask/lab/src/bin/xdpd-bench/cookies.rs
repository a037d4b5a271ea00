//! A spoofed SYN flood at a listener, and the real clients that come meanwhile.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use xdpd_lab::frame::{Packet, SYN, TCP};
use xdpd_lab::{Daemon, Lab, Peer, kernel_counter, pin_to_cpu, run};

use crate::figure::Figure;
use crate::flood::{Flood, ROUND};
use crate::nft;
use crate::report::{Report, isolated, row};

const CLIENTS: u64 = 300;
/// A client repeats its SYN after a second.
const PATIENCE: Duration = Duration::from_millis(900);
pub const RULE: &str =
    "[[rules]]\nname = 'web'\nproto = 'tcp'\ndport = 80\nsyncookies = true\naction = 'pass'";

#[derive(Clone, Copy)]
enum Answerer {
    Kernel,
    Synproxy,
    Xdpd { mode: &'static str },
}

/// In thousands of SYNs a second, and then percentages: the SYNs that reached the IP stack, and by
/// CPU the clients that got in at their first.
fn measure(answerer: Answerer) -> (Figure, f64, [f64; 2]) {
    let lab = Lab::enter();
    let peer = lab.peer(0);
    run(&format!("ip route add default via {}", peer.address(2)));
    let listener = TcpListener::bind((peer.address(1), 80)).unwrap();
    let _daemon = match answerer {
        Answerer::Kernel => None,
        Answerer::Synproxy => {
            nft::synproxy();
            None
        }
        Answerer::Xdpd { mode } => {
            Some(Daemon::start(&lab, &format!("[interfaces.eth0]\nmode = '{mode}'\n{RULE}")))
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
            // Bounded, as the clients are.
            let rounds = (0..3000).take_while(|_| !clients.is_finished());
            rounds.for_each(|_| _ = flood.send(ROUND, None));
            100.0 * clients.join().unwrap() as f64 / CLIENTS as f64
        })
    };
    (rate, 100.0 * reached, [0, 1].map(admitted))
}

/// How many connect in time, and are heard by the server.
fn connect_all(peer: &Peer, listener: &TcpListener, cpu: usize) -> usize {
    let server = SocketAddr::from((peer.address(1), 80));
    let connect = |_: &u64| {
        let Ok(mut client) = TcpStream::connect_timeout(&server, PATIENCE) else { return false };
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
        ("The kernel's own cookies", Answerer::Kernel),
        ("nftables' synproxy", Answerer::Synproxy),
        ("xdpd, native", Answerer::Xdpd { mode: "native" }),
        ("xdpd, generic", Answerer::Xdpd { mode: "generic" }),
    ]
    .map(|(name, answerer)| (name, isolated(|| measure(answerer))));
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
