//! Requests between the peer's own address and the host: to two services on the host, and the
//! host's own downloads and lookups.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::services::{
    DNS_PORT, DOWNLOAD_BYTES, DOWNLOAD_PORT, MAGIC, REQUEST_BYTES, TCP_PORT, UDP_PORT,
};
use super::task::MAX_RUN;
use crate::network::{Namespace, Peer};
use crate::scale::scaled;

/// How long a client waits. TCP has time to retransmit a segment once, and UDP gets one try.
fn timeout() -> Duration {
    Duration::from_millis(scaled(1500, 15_000))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Errand {
    /// A request from the peer to the host, each on a new connection or from a new port.
    TcpRequest,
    UdpRequest,
    /// A request from the host to the peer: a download over TCP, or a lookup over UDP.
    Download,
    Lookup,
}

impl Errand {
    pub const ALL: [Self; 4] = [Self::TcpRequest, Self::UdpRequest, Self::Download, Self::Lookup];

    /// Makes a request. As in many protocols, it has a fixed start, a counter and a nonce.
    pub fn request(number: u64) -> [u8; REQUEST_BYTES] {
        let mut request = std::array::from_fn(|_| fastrand::u8(..));
        request[..12].copy_from_slice(&[MAGIC, &number.to_be_bytes()].concat());
        request
    }

    fn run(self, server: IpAddr, number: u64) -> io::Result<bool> {
        let (request, mut answer) = (Self::request(number), Vec::new());
        let over_tcp = |port, answer: &mut Vec<u8>| {
            let mut stream = TcpStream::connect_timeout(&(server, port).into(), timeout())?;
            stream.set_read_timeout(Some(timeout()))?;
            stream.write_all(&request)?;
            stream.read_to_end(answer).map(drop)
        };
        // The socket is not connected, so only xdpd's flow table can tell that the answer is
        // expected.
        let over_udp = |port, answer: &mut Vec<u8>| {
            let socket = UdpSocket::bind("[::]:0")?;
            socket.set_read_timeout(Some(timeout()))?;
            socket.send_to(&request, SocketAddr::from((server, port)))?;
            answer.resize(REQUEST_BYTES, 0);
            socket.recv(answer).map(drop)
        };
        match self {
            Self::TcpRequest => over_tcp(TCP_PORT, &mut answer),
            Self::UdpRequest => over_udp(UDP_PORT, &mut answer),
            Self::Download => over_tcp(DOWNLOAD_PORT, &mut answer),
            Self::Lookup => over_udp(DNS_PORT, &mut answer),
        }?;
        let bytes = if self == Self::Download { DOWNLOAD_BYTES } else { REQUEST_BYTES };
        Ok(answer == request.repeat(bytes / REQUEST_BYTES))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub done: usize,
    pub failed: Vec<Errand>,
}

impl Tally {
    /// Returns the percentage of requests that failed.
    pub fn harm(&self) -> f64 {
        100.0 * self.failed.len() as f64 / self.done as f64
    }
}

/// A thread for each kind of request, which alternates between IPv4 and IPv6.
pub struct Clients {
    /// When each request began, its kind, and whether it succeeded.
    results: Arc<Mutex<Vec<(Instant, Errand, bool)>>>,
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Clients {
    /// Starts the threads. Each sleeps for `pause` after a request.
    pub fn start(peer: &Peer, errands: &[Errand], pause: Duration) -> Self {
        let (results, is_over) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<AtomicBool>::default());
        let start = |&errand: &Errand| {
            let is_from_peer = matches!(errand, Errand::TcpRequest | Errand::UdpRequest);
            let (namespace, server) =
                if is_from_peer { (&peer.namespace, 1) } else { (&Namespace::current(), 2) };
            let servers = [peer.address(server).into(), peer.address6(server).into()];
            let (results, is_over, start) = (results.clone(), is_over.clone(), Instant::now());
            let work = move || {
                for number in
                    (0..).take_while(|_| !is_over.load(SeqCst) && start.elapsed() < MAX_RUN)
                {
                    let began = Instant::now();
                    let is_done = errand.run(servers[number as usize % 2], number).unwrap_or(false);
                    results.lock().unwrap().push((began, errand, is_done));
                    thread::sleep(pause);
                }
            };
            namespace.inside(|| thread::spawn(work))
        };
        let threads = errands.iter().map(start).collect();
        Self { results, is_over, threads }
    }

    /// Counts the requests that began at or after `since`, and have finished.
    pub fn tally(&self, since: Instant) -> Tally {
        let results = self.results.lock().unwrap();
        let later = || results.iter().filter(|result| result.0 >= since);
        Tally {
            done: later().count(),
            failed: later().filter(|result| !result.2).map(|result| result.1).collect(),
        }
    }

    /// Stops the threads, and waits for the requests that are under way.
    pub fn stop(&mut self) {
        self.is_over.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.stop();
    }
}
