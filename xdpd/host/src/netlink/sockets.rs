//! Lists this host's TCP and UDP sockets.

use std::io;
use std::net::{IpAddr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::socket::{Attributes, Socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKMEMINFO: u16 = 7;
/// The position of `SK_MEMINFO_DROPS` in that attribute.
const DROPS: usize = 8;
/// Masks of the kernel's TCP states. A UDP socket is `ESTABLISHED` if connected, else `CLOSE`.
const ESTABLISHED: u32 = 1 << 1;
const UNCONNECTED: u32 = 1 << 7;
const LISTENING: u32 = 1 << 10;
/// `FIN_WAIT1`, `FIN_WAIT2` and `CLOSE_WAIT`.
const HALF_CLOSED: u32 = 1 << 4 | 1 << 5 | 1 << 8;

/// `inet_diag_sockid`. The ports are in network order.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Identity {
    ports: [u16; 2],
    addresses: [[u8; 16]; 2],
    rest: [u32; 3],
}

/// `inet_diag_req_v2`
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Query {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    identity: Identity,
}

/// `inet_diag_msg`
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Answer {
    family: u8,
    state_and_timers: [u8; 3],
    identity: Identity,
    expires: u32,
    queues: [u32; 2],
    user: u32,
    inode: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub is_tcp: bool,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub inode: u32,
    /// The packets that found its buffer or its queue full.
    pub drops: u32,
    /// Whether a listener has as many connections waiting as it may.
    pub is_queue_full: bool,
}

/// Lists the sockets that any client can send to: TCP listeners and unconnected UDP sockets.
pub fn servers() -> io::Result<Vec<Entry>> {
    let mut all = Vec::new();
    each(true, LISTENING, |entry| all.push(entry))?;
    each(false, UNCONNECTED, |entry| all.push(entry))?;
    Ok(all)
}

/// Calls `take` for each open TCP connection and each connected UDP socket.
pub fn each_connected(mut take: impl FnMut(Entry)) -> io::Result<()> {
    each(true, ESTABLISHED | HALF_CLOSED, &mut take)?;
    each(false, ESTABLISHED, take)
}

fn each(is_tcp: bool, states: u32, mut take: impl FnMut(Entry)) -> io::Result<()> {
    let socket = Socket::open(NETLINK_SOCK_DIAG)?;
    for family in [libc::AF_INET, libc::AF_INET6] {
        let query = Query {
            family: family as u8,
            protocol: if is_tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP } as u8,
            extensions: 1 << (INET_DIAG_SKMEMINFO - 1),
            states,
            ..Query::zeroed()
        };
        socket.dump_each(SOCK_DIAG_BY_FAMILY, bytemuck::bytes_of(&query), |reply| {
            entry(reply, is_tcp).into_iter().for_each(&mut take)
        })?;
    }
    Ok(())
}

fn entry(reply: &[u8], is_tcp: bool) -> Option<Entry> {
    let answer: Answer = bytemuck::pod_read_unaligned(reply.get(..size_of::<Answer>())?);
    let [local, remote] = [0, 1].map(|side| {
        let bytes @ [a, b, c, d, ..] = answer.identity.addresses[side];
        let is_ipv4 = i32::from(answer.family) == libc::AF_INET;
        let address = if is_ipv4 { IpAddr::from([a, b, c, d]) } else { IpAddr::from(bytes) };
        SocketAddr::new(address.to_canonical(), u16::from_be(answer.identity.ports[side]))
    });
    let attributes = Attributes::after_header(size_of::<Answer>(), reply).ok()?;
    let memory = attributes.bytes(INET_DIAG_SKMEMINFO).unwrap_or_default();
    let drops = memory.as_chunks().0.get(DROPS).map_or(0, |&bytes| u32::from_ne_bytes(bytes));
    let [waiting, backlog] = answer.queues;
    let is_queue_full = is_tcp && waiting > backlog;
    Some(Entry { is_tcp, local, remote, inode: answer.inode, drops, is_queue_full })
}
