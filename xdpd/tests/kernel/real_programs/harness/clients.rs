//! Clients that use the kernel's own sockets, each from an address of its own.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};
use xdpd_lab::scaled;

const THREADS: usize = 32;

/// Long enough for three SYNs, which TCP sends after 0, 1 and at most 3 seconds.
pub fn three_tries() -> Duration {
    Duration::from_millis(scaled(3500, 10_000))
}

/// An address in 10.0.0.0/8. Clients with neighboring numbers are in different networks.
pub fn client_address(number: usize) -> IpAddr {
    let [.., high, low] = number.to_be_bytes();
    Ipv4Addr::new(10, low, high, 7).into()
}

/// Connects from `source`, and gives up after [`three_tries`].
pub fn connect_from(source: IpAddr, server: SocketAddr) -> io::Result<TcpStream> {
    let family = if source.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let stream =
        TcpStream::from(socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    // The write timeout also limits `connect`.
    stream.set_write_timeout(Some(three_tries()))?;
    stream.set_read_timeout(Some(three_tries()))?;
    socket::bind(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(source, 0)))?;
    socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(server))?;
    Ok(stream)
}

/// Fetches a file over HTTP, and returns its contents.
pub fn http_get(mut stream: TcpStream, name: &str) -> io::Result<Vec<u8>> {
    stream.write_all(format!("GET /{name} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response)?;
    match response.windows(4).position(|bytes| bytes == b"\r\n\r\n") {
        Some(end) if response.starts_with(b"HTTP/1.1 200") => Ok(response.split_off(end + 4)),
        _ => Err(io::Error::other("the server did not send the file")),
    }
}

/// Calls `visit` for each number, at even intervals over `duration`, and returns the results in
/// order. Visits overlap, so that one that waits does not hold up the others.
pub fn crowd<T: Send>(
    numbers: Range<usize>,
    duration: Duration,
    visit: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let deadline = duration + 3 * three_tries();
    let visit_next = || {
        let index = next.fetch_add(1, Relaxed);
        (index < numbers.len() && start.elapsed() < deadline).then(|| {
            let due = duration.mul_f64(index as f64 / numbers.len() as f64);
            thread::sleep(due.saturating_sub(start.elapsed()));
            (index, visit(numbers.start + index))
        })
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let work = || std::iter::from_fn(visit_next).collect::<Vec<_>>();
        let threads: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(results.len(), numbers.len(), "so many clients waited that the rest never began");
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

pub fn mbit_per_second(bytes: u64, time: Duration) -> f64 {
    bytes as f64 * 8e-6 / time.as_secs_f64()
}
