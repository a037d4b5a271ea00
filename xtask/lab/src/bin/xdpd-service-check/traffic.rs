//! A banned and an allowed source, which take turns to send numbered packets.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use xdpd_lab::{Peer, Wire};

pub const BANNED: &str = "198.18.1.66";
const PORT: u16 = 7000;
const PAUSE: Duration = Duration::from_millis(10);
const MAX_ROUNDS: u32 = 200_000;
const MAX_TIME: Duration = Duration::from_secs(900);

pub struct Traffic<'a> {
    peer: &'a Peer,
    wire: Wire,
    socket: UdpSocket,
}

impl<'a> Traffic<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        let socket = UdpSocket::bind((peer.address(1), PORT)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self { peer, wire: peer.wire(), socket }
    }

    pub fn is_filtered(&self) -> bool {
        self.round(0)
    }

    /// Sends a banned packet and then an allowed one, and returns whether the banned one was
    /// dropped. It is sent first, so it would also arrive first.
    fn round(&self, number: u32) -> bool {
        let packet = || self.peer.udp(PORT).with(|udp| udp.payload = number.to_be_bytes().into());
        self.wire.send([packet().from(BANNED).bytes(), packet().bytes()]);
        let receive = || {
            let mut payload = [0; 4];
            let received = self.socket.recv_from(&mut payload);
            let (_, source) = received.unwrap_or_else(|_| panic!("packet {number} was lost"));
            assert_eq!(u32::from_be_bytes(payload), number);
            source.ip()
        };
        let is_dropped = receive() == self.peer.address(2);
        if !is_dropped {
            assert_eq!(receive(), self.peer.address(2));
        }
        is_dropped
    }

    /// Checks throughout `work` that no banned packet passes and no allowed one is lost. Returns
    /// how many packets each source sent.
    pub fn without_a_gap(&self, work: impl FnOnce()) -> u32 {
        let (is_done, start) = (AtomicBool::new(false), Instant::now());
        thread::scope(|scope| {
            let sender = scope.spawn(|| {
                xdpd_lab::pin_to_cpu(0);
                let mut rounds = 0;
                while !is_done.load(Ordering::Relaxed) {
                    assert!(rounds < MAX_ROUNDS && start.elapsed() < MAX_TIME, "out of time");
                    assert!(self.round(rounds), "banned packet {rounds} passed");
                    rounds += 1;
                    thread::sleep(PAUSE);
                }
                rounds
            });
            work();
            is_done.store(true, Ordering::Relaxed);
            sender.join().unwrap()
        })
    }
}
