//! Sends real traffic over veth. The sending CPU also does the receiver's work, unless a packet is
//! steered to another CPU.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use xdpd_lab::frame::Packet;
use xdpd_lab::{Peer, Wire, pin_to_cpu, within};

use super::driver::on_cpu;
use crate::inputs::prefixes::public_ipv4;
use crate::results::figure::Figure;

pub const ROUNDS: usize = 5;
pub const ROUND: Duration = Duration::from_millis(150);
const BURST: usize = 64;

pub struct Flood {
    wire: Wire,
    frames: Vec<Vec<u8>>,
    pub sent: u64,
}

/// One round of sending.
pub struct Round {
    /// In thousands of packets a second.
    pub rate: f64,
    /// The share of the time that went into sending and receiving.
    pub busy: f64,
}

impl Flood {
    pub fn of(peer: &Peer, packets: &[Packet]) -> Self {
        Self { wire: peer.wire(), frames: packets.iter().map(Packet::bytes).collect(), sent: 0 }
    }

    /// Makes a flood from copies of a packet, with random source addresses and ports.
    pub fn spoofed(peer: &Peer, packet: &Packet) -> Self {
        let mut random = Rng::with_seed(8);
        let spoof = |_| {
            let src = std::net::Ipv4Addr::from(public_ipv4(&mut random)).into();
            Packet { src, sport: random.u16(1024..), ..packet.clone() }
        };
        Self::of(peer, &(0..4096).map(spoof).collect::<Vec<_>>())
    }

    /// Sends one burst on the calling thread, and returns how long that took.
    pub fn burst(&mut self) -> Duration {
        let (from, start) = (self.sent as usize % self.frames.len(), Instant::now());
        self.wire.send(&self.frames[from..from + BURST]);
        self.sent += BURST as u64;
        start.elapsed()
    }

    /// Sends some bursts, and returns the median of their nanoseconds per packet.
    pub fn cost(&mut self, bursts: usize) -> f64 {
        let each = |_| self.burst().as_nanos() as f64 / BURST as f64;
        on_cpu(0, || (0..bursts).map(each).collect::<Figure>().median())
    }

    /// Sends from CPU 0 for `time`, at `rate` thousand packets a second or else as fast as
    /// possible.
    pub fn send(&mut self, time: Duration, rate: Option<f64>) -> Round {
        on_cpu(0, || {
            let (start, before, mut busy) = (Instant::now(), self.sent, Duration::ZERO);
            while start.elapsed() < time {
                busy += self.burst();
                if let Some(rate) = rate {
                    let due = Duration::from_secs_f64((self.sent - before) as f64 / rate / 1e3);
                    thread::sleep(due.saturating_sub(start.elapsed()));
                }
            }
            let time = start.elapsed();
            let rate = (self.sent - before) as f64 / time.as_secs_f64() / 1e3;
            Round { rate, busy: busy.div_duration_f64(time) }
        })
    }

    /// Measures the rate at full speed, in thousands of packets a second.
    pub fn top_rate(&mut self) -> Figure {
        (0..ROUNDS).map(|_| self.send(ROUND, None).rate).collect()
    }

    /// Returns the rate at which packets arrive, according to `arrived`, and the percentage lost.
    pub fn delivery(&mut self, arrived: impl Fn() -> u64) -> [Figure; 2] {
        let round = |_| {
            let (sent, before) = (self.sent, arrived());
            let rate = self.send(ROUND, None).rate;
            let (sent, got) = (self.sent - sent, settled(&arrived) - before);
            assert!((1..=sent).contains(&got), "{got} of {sent} packets arrived");
            (rate * got as f64 / sent as f64, 100.0 * (sent - got) as f64 / sent as f64)
        };
        let (rates, lost) = (0..ROUNDS).map(round).unzip();
        [Figure(rates), Figure(lost)]
    }
}

/// Waits until a counter stops changing because the queues have drained, and returns its value.
pub fn settled(count: impl Fn() -> u64) -> u64 {
    let mut last = None;
    within(Duration::from_secs(5), || last.replace(count()) == last);
    last.unwrap()
}

/// A TCP echo server in the lab, and its client on the peer.
pub struct Service {
    client: TcpStream,
}

impl Service {
    /// The server ends when the client is dropped.
    pub fn start(peer: &Peer) -> Self {
        let listener = TcpListener::bind((peer.address(1), 0)).unwrap();
        let (address, timeout) = (listener.local_addr().unwrap(), Duration::from_secs(10));
        let client = peer.namespace.inside(|| TcpStream::connect_timeout(&address, timeout));
        let (client, mut server) = (client.unwrap(), listener.accept().unwrap().0);
        for end in [&client, &server] {
            end.set_nodelay(true).unwrap();
            end.set_read_timeout(Some(timeout)).unwrap();
        }
        thread::spawn(move || {
            pin_to_cpu(0);
            let mut byte = [0];
            while server.read_exact(&mut byte).and_then(|()| server.write_all(&byte)).is_ok() {}
        });
        Self { client }
    }

    /// Exchanges one byte after another on CPU 0 for `time`. Returns each round trip in
    /// microseconds.
    pub fn transact(&mut self, time: Duration) -> Figure {
        on_cpu(0, || {
            let (start, mut latencies) = (Instant::now(), Figure::default());
            while start.elapsed() < time {
                let (sent, request, mut reply) = (Instant::now(), [latencies.0.len() as u8], [0]);
                self.client.write_all(&request).unwrap();
                self.client.read_exact(&mut reply).unwrap();
                assert_eq!(reply, request);
                latencies.0.push(sent.elapsed().as_secs_f64() * 1e6);
            }
            latencies
        })
    }
}
