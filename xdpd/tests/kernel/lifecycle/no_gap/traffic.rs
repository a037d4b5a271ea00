//! Sends numbered packets in the background while a test reloads, kills or upgrades the daemon.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use xdpd_lab::frame::Packet;
use xdpd_lab::{Peer, eventually, scaled};

/// A source that a ban drops.
pub const BANNED: &str = "198.18.1.66";
/// A source that a rule drops.
pub const LISTED: &str = "198.18.1.77";
const PORT: u16 = 9;
/// A port that a rule forwards.
const RELAYED_PORT: u16 = 10;
/// Smaller than every queue on the path, so that a busy machine loses no packet.
const MAX_IN_FLIGHT: u64 = 2048;
const MAX_ROUNDS: u64 = 20_000_000;
const LONGEST: Duration = Duration::from_secs(900);

/// Each round is an allowed packet, a banned one, a listed one and one to forward.
pub struct Traffic {
    rounds: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    sender: Option<JoinHandle<Inbox>>,
}

struct Inbox {
    socket: UdpSocket,
    allowed: Vec<u64>,
    blocked: Vec<u64>,
}

impl Inbox {
    fn collect(&mut self) {
        let mut payload = [0; 8];
        while let Ok((_, source)) = self.socket.recv_from(&mut payload) {
            let is_blocked = [BANNED, LISTED].contains(&&*source.ip().to_string());
            let numbers = if is_blocked { &mut self.blocked } else { &mut self.allowed };
            numbers.push(u64::from_be_bytes(payload));
        }
    }
}

impl Traffic {
    pub fn start(peer: &Peer) -> Self {
        let socket = UdpSocket::bind(("0.0.0.0", PORT)).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut inbox = Inbox { socket, allowed: Vec::new(), blocked: Vec::new() };
        let (wire, allowed) = (peer.wire(), peer.udp(PORT));
        let (banned, listed) = (allowed.clone().from(BANNED), allowed.clone().from(LISTED));
        let round = [allowed, banned, listed, peer.udp(RELAYED_PORT)];
        let (rounds, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (sent, stopped) = (rounds.clone(), stop.clone());
        let pause = Duration::from_micros(scaled(50, 2000));
        let sender = thread::spawn(move || {
            let (start, mut number) = (Instant::now(), 0);
            while !stopped.load(Ordering::SeqCst) {
                assert!(number < MAX_ROUNDS && start.elapsed() < LONGEST, "the traffic ran out");
                if number < inbox.allowed.len() as u64 + MAX_IN_FLIGHT {
                    let payload = number.to_be_bytes().to_vec();
                    let numbered = |packet: &Packet| {
                        Packet { payload: payload.clone(), ..packet.clone() }.bytes()
                    };
                    wire.send(round.iter().map(numbered));
                    number = sent.fetch_add(1, Ordering::SeqCst) + 1;
                }
                thread::sleep(pause);
                inbox.collect();
            }
            inbox
        });
        Self { rounds, stop, sender: Some(sender) }
    }

    /// Returns once some more packets have been sent.
    pub fn flow(&self) {
        let goal = self.rounds.load(Ordering::SeqCst) + 20;
        eventually("more packets are sent", || self.rounds.load(Ordering::SeqCst) >= goal);
    }

    /// Checks that every allowed packet arrived once and no blocked one did. Returns the rounds.
    pub fn finish(&mut self) -> u64 {
        self.flow();
        self.stop.store(true, Ordering::SeqCst);
        let mut inbox = self.sender.take().unwrap().join().unwrap();
        let rounds = self.rounds.load(Ordering::SeqCst);
        xdpd_lab::within(Duration::from_secs(30), || {
            inbox.collect();
            inbox.allowed.len() as u64 >= rounds
        });
        assert_eq!(inbox.blocked.first(), None, "{} got through", inbox.blocked.len());
        inbox.allowed.sort_unstable();
        let first_wrong = (0..).zip(&inbox.allowed).find(|(due, found)| due != *found);
        assert_eq!((inbox.allowed.len() as u64, first_wrong), (rounds, None), "lost or doubled");
        rounds
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::SeqCst);
    }
}
