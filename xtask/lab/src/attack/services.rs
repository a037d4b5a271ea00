//! The servers that floods and clients aim at. They echo a request, and ignore anything else.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant};

use nix::libc::in6_pktinfo;
use nix::sys::socket::sockopt::{Ipv6RecvPacketInfo, RcvBufForce};
use nix::sys::socket::{
    Backlog, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, listen, recvmsg, sendmsg,
    setsockopt,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::task::{MAX_RUN, Task};
use crate::network::Peer;

pub const TCP_PORT: u16 = 7080;
pub const UDP_PORT: u16 = 7053;
/// A port that is free for a test's own service.
pub const GAME_PORT: u16 = 7777;
/// The ports of the servers on the peer.
pub(super) const DOWNLOAD_PORT: u16 = 80;
pub(super) const DNS_PORT: u16 = 53;
pub(super) const DOWNLOAD_BYTES: usize = 64 << 10;
pub(super) const REQUEST_BYTES: usize = 32;
/// Every valid request starts with these bytes.
pub(super) const MAGIC: &[u8] = b"LAB1";

/// Enough for a service to lose nothing of a flood while its thread waits for a CPU.
const LARGE_BUFFER: usize = 16 << 20;
const STALL: Duration = Duration::from_millis(20);
const STALL_INTERVAL: Duration = Duration::from_millis(500);
/// How much lost time a service with a capacity may make up for.
const MAX_CATCH_UP: Duration = Duration::from_millis(50);

/// A TCP and a UDP service on the host, and one of each on the peer.
pub struct Services {
    pub udp: UdpService,
    _lookups: UdpService,
    _tcp: [TcpService; 2],
}

impl Services {
    pub fn start(peer: &Peer) -> Self {
        let (downloads, _lookups) = peer.namespace.inside(|| {
            let downloads = TcpService::with_answers_of(DOWNLOAD_BYTES, DOWNLOAD_PORT);
            (downloads, UdpService::start(DNS_PORT, Behavior::Answers))
        });
        let udp = UdpService::start(UDP_PORT, Behavior::Answers);
        Self { udp, _lookups, _tcp: [TcpService::start(TCP_PORT), downloads] }
    }
}

/// Answers one request on each connection, until it is dropped.
pub struct TcpService {
    _task: Task,
}

impl TcpService {
    pub fn start(port: u16) -> Self {
        Self::with_answers_of(REQUEST_BYTES, port)
    }

    fn with_answers_of(bytes: usize, port: u16) -> Self {
        let listener = TcpListener::bind(("::", port)).unwrap();
        listen(&listener, Backlog::MAXCONN).unwrap();
        listener.set_nonblocking(true).unwrap();
        let answer = move |mut stream: TcpStream| async move {
            let mut request = [0; REQUEST_BYTES];
            stream.read_exact(&mut request).await?;
            stream.write_all(&request.repeat(bytes / REQUEST_BYTES)).await?;
            io::Result::Ok(())
        };
        let serve = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(timeout(Duration::from_secs(30), answer(stream)));
            }
        };
        Self { _task: Task::spawn(serve) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behavior {
    /// Answers every request, and loses none.
    Answers,
    /// Answers this many requests a second. More than that overflow its default socket buffer.
    AnswersAtMost(u32),
    /// Answers, but pauses for 20 ms twice a second, as for a garbage collection. At a high rate,
    /// its default socket buffer then loses a few percent.
    Stalls,
    /// Takes every request, and answers none, like a syslog server.
    Silent,
}

/// Dropping this value closes the port. To restart a service, drop it and start another.
pub struct UdpService {
    served: Arc<Mutex<HashMap<IpAddr, u64>>>,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl UdpService {
    pub fn start(port: u16, behavior: Behavior) -> Self {
        let socket = UdpSocket::bind(("::", port)).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        setsockopt(&socket, Ipv6RecvPacketInfo, &true).unwrap();
        if matches!(behavior, Behavior::Answers | Behavior::Silent) {
            setsockopt(&socket, RcvBufForce, &LARGE_BUFFER).unwrap();
        }
        let mut service = Self { served: Arc::default(), is_over: Arc::default(), thread: None };
        let (served, is_over) = (service.served.clone(), service.is_over.clone());
        service.thread = Some(thread::spawn(move || {
            let (start, mut due, mut buffer) = (Instant::now(), Instant::now(), [0; 2048]);
            while !is_over.load(SeqCst) && start.elapsed() < MAX_RUN {
                let Some((length, client, local)) = receive(&socket, &mut buffer) else { continue };
                if !buffer[..length].starts_with(MAGIC) {
                    continue;
                }
                *served
                    .lock()
                    .unwrap()
                    .entry(IpAddr::from(client.ip()).to_canonical())
                    .or_default() += 1;
                if behavior != Behavior::Silent {
                    let (answer, from) = (
                        [IoSlice::new(&buffer[..length])],
                        [ControlMessage::Ipv6PacketInfo(&local)],
                    );
                    let _ = sendmsg(
                        socket.as_raw_fd(),
                        &answer,
                        &from,
                        MsgFlags::empty(),
                        Some(&client),
                    );
                }
                due = behavior.pause(due);
            }
        }));
        service
    }

    /// Returns how many valid requests it has taken from each source since the last call.
    pub fn take_counts(&self) -> HashMap<IpAddr, u64> {
        std::mem::take(&mut self.served.lock().unwrap())
    }
}

/// Returns a datagram's length, its sender, and the address that the answer has to come from.
fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> Option<(usize, SockaddrIn6, in6_pktinfo)> {
    let (mut parts, mut control) = ([IoSliceMut::new(buffer)], [0; 64]);
    let message =
        recvmsg(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty()).ok()?;
    let ControlMessageOwned::Ipv6PacketInfo(local) = message.cmsgs().ok()?.next()? else {
        return None;
    };
    Some((message.bytes, message.address?, in6_pktinfo { ipi6_ifindex: 0, ..local }))
}

impl Behavior {
    /// Sleeps after a request, if the service is slow. Takes and returns the time of its next pause.
    fn pause(self, due: Instant) -> Instant {
        let now = Instant::now();
        match self {
            Self::AnswersAtMost(rate) => {
                // One long sleep costs less CPU than several short ones.
                if due > now + Duration::from_millis(1) {
                    sleep(due - now);
                }
                due.max(now - MAX_CATCH_UP) + Duration::from_secs(1) / rate
            }
            Self::Stalls if now >= due => {
                sleep(STALL);
                now + STALL_INTERVAL
            }
            _ => due,
        }
    }
}

impl Drop for UdpService {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
