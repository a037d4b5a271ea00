//! Requests and replies on a netlink socket.
//!
//! Replies stay bytes, and callers decode only the attributes that they need. Decoding a whole
//! message would fail on an alias or a label that is not UTF-8, and that device would be missed.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use netlink_packet_core::{
    DecodeError, DoneBuffer, Emitable, ErrorBuffer, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR,
    NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NlaBuffer, NlasIterator,
};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;

const REPLY_TIMEOUT: TimeVal = TimeVal::new(4, 0);
const DUMP_ATTEMPTS: usize = 3;

pub struct Socket(netlink_sys::Socket);

impl Socket {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = netlink_sys::Socket::new(protocol)?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &REPLY_TIMEOUT)?;
        Ok(Self(socket))
    }

    /// Sends a request, and returns the payload of each reply.
    pub fn request(&self, kind: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut replies = Vec::new();
        self.exchange(kind, NLM_F_ACK, payload, |reply| replies.push(reply.to_vec()))?;
        Ok(replies)
    }

    /// Dumps a list, and retries if it changes meanwhile. The last try may still miss an object.
    pub fn dump(&self, kind: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut replies = Vec::new();
        for _ in 0..DUMP_ATTEMPTS {
            replies.clear();
            if !self.exchange(kind, NLM_F_DUMP, payload, |reply| replies.push(reply.to_vec()))? {
                break;
            }
        }
        Ok(replies)
    }

    /// Streams a dump to `take`. If the list changes meanwhile, the dump may miss an object.
    pub fn dump_each(&self, kind: u16, payload: &[u8], take: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(kind, NLM_F_DUMP, payload, take).map(drop)
    }

    /// Returns true if the list being dumped changed meanwhile.
    fn exchange(
        &self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        mut take: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        let mut header = NetlinkHeader::default();
        (header.message_type, header.flags) = (kind, NLM_F_REQUEST | flags);
        header.length = (header.buffer_len() + payload.len()) as u32;
        self.0.send(&[&encode(&header), payload].concat(), 0)?;

        let mut is_interrupted = false;
        loop {
            let datagram = match self.0.recv_from_full() {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                received => received?.0,
            };
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                is_interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                match final_status(&message).map_err(io::Error::other)? {
                    Some(0) => return Ok(is_interrupted),
                    Some(code) => return Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    None => take(message.payload()),
                }
                let length = (message.length() as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
            }
        }
    }
}

/// Returns zero or a negated error number if this message ends the exchange, and otherwise `None`.
fn final_status(message: &NetlinkBuffer<&[u8]>) -> Result<Option<i32>, DecodeError> {
    Ok(match message.message_type() {
        NLMSG_DONE => Some(DoneBuffer::new_checked(message.payload())?.code()),
        NLMSG_ERROR => {
            Some(ErrorBuffer::new_checked(message.payload())?.code().map_or(0, Into::into))
        }
        _ => None,
    })
}

/// Opens a socket that receives the notifications of these rtnetlink groups.
pub fn subscribe(groups: &[u32]) -> io::Result<netlink_sys::Socket> {
    let mut socket = netlink_sys::Socket::new(netlink_sys::protocols::NETLINK_ROUTE)?;
    socket.bind_auto()?;
    groups.iter().try_for_each(|&group| socket.add_membership(group))?;
    Ok(socket)
}

pub fn encode(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

/// The attributes of a message, or those nested in one of them.
pub struct Attributes<'a>(Vec<NlaBuffer<&'a [u8]>>);

impl<'a> Attributes<'a> {
    pub fn after_header(length: usize, payload: &'a [u8]) -> io::Result<Self> {
        let all = NlasIterator::new(payload.get(length..).unwrap_or_default());
        all.collect::<Result<_, _>>().map(Self).map_err(io::Error::other)
    }

    pub fn all(&self, kind: u16) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |nla| nla.kind() == kind).map(NlaBuffer::value)
    }

    pub fn bytes(&self, kind: u16) -> Option<&[u8]> {
        self.all(kind).next()
    }

    pub fn number<T: bytemuck::Pod>(&self, kind: u16) -> Option<T> {
        bytemuck::try_pod_read_unaligned(self.bytes(kind)?).ok()
    }

    pub fn address(&self, kind: u16) -> Option<IpAddr> {
        let v4 = self.number::<[u8; 4]>(kind).map(IpAddr::from);
        v4.or(self.number::<[u8; 16]>(kind).map(IpAddr::from))
    }

    /// Returns the attributes inside the attribute `kind`, or an empty list if that is absent.
    pub fn nested(&self, kind: u16) -> io::Result<Attributes<'_>> {
        Attributes::after_header(0, self.bytes(kind).unwrap_or_default())
    }
}
