//! Sends and receives whole frames.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::socket::{self, AddressFamily, MsgFlags, MultiHeaders, SockFlag, SockType, sockopt};
use nix::sys::time::TimeVal;
use nix::unistd::Pid;

use crate::os::sys;

const BATCH: usize = 64;
const SENDING_TIME: Duration = Duration::from_secs(120);

/// Keeps the calling thread on one CPU. On veth, that CPU then also runs the receiver's program.
pub fn pin_to_cpu(cpu: usize) {
    pin_thread(Pid::from_raw(0), cpu);
}

pub fn pin_thread(thread: Pid, cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu).unwrap();
    sched_setaffinity(thread, &set).unwrap();
}

/// A packet socket on one device.
pub struct Wire {
    socket: OwnedFd,
    index: u32,
}

impl Wire {
    pub fn open(device: &str) -> Self {
        let socket =
            socket::socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None);
        let wire =
            Self { socket: socket.unwrap(), index: nix::net::if_::if_nametoindex(device).unwrap() };
        sys::bind_packet_socket(&wire.socket, wire.index, false).unwrap();
        wire
    }

    /// From now on, keeps the frames that arrive on the device.
    pub fn listening(self) -> Self {
        socket::setsockopt(&self.socket, sockopt::RcvBufForce, &(256 << 20)).unwrap();
        sys::bind_packet_socket(&self.socket, self.index, true).unwrap();
        self
    }

    /// Sends each frame exactly once, and retries while the device's ring is full.
    pub fn send<F: AsRef<[u8]>>(&self, frames: impl IntoIterator<Item = F>) {
        let (mut frames, start) = (frames.into_iter(), Instant::now());
        let mut headers = MultiHeaders::<()>::preallocate(BATCH, None);
        let mut batch: Vec<F> = Vec::new();
        loop {
            batch.extend(frames.by_ref().take(BATCH - batch.len()));
            if batch.is_empty() {
                return;
            }
            assert!(start.elapsed() < SENDING_TIME, "sending takes too long");
            let slices: Vec<_> = batch.iter().map(|frame| [IoSlice::new(frame.as_ref())]).collect();
            let (fd, to) = (self.socket.as_raw_fd(), [None; BATCH]);
            let sent = match socket::sendmmsg(fd, &mut headers, &slices, to, [], MsgFlags::empty())
            {
                Ok(sent) => sent.count(),
                Err(Errno::ENOBUFS | Errno::EAGAIN | Errno::EINTR) => 0,
                Err(cause) => panic!("cannot send: {cause}"),
            };
            batch.drain(..sent);
        }
    }

    pub fn repeat(&self, frame: &[u8], count: usize) {
        self.send(std::iter::repeat_n(frame, count));
    }

    /// Returns the next frame, or `None` after `timeout`. The kernel strips the outer VLAN tag.
    pub fn receive(&self, timeout: Duration) -> Option<Vec<u8>> {
        let time = TimeVal::new(timeout.as_secs() as _, timeout.subsec_micros() as _);
        socket::setsockopt(&self.socket, sockopt::ReceiveTimeout, &time).unwrap();
        let mut frame = [0; 16384];
        let length = socket::recv(self.socket.as_raw_fd(), &mut frame, MsgFlags::empty()).ok()?;
        Some(frame[..length].to_vec())
    }

    /// Receives frames until none has come for 300 ms.
    pub fn drain(&self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.receive(Duration::from_millis(300))).take(5_000_000).collect()
    }
}
