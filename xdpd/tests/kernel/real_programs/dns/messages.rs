//! Builds DNS queries, sends them, and reads the header of the answer.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use crate::real_programs::harness::clients::connect_from;

/// An EDNS record that allows answers of 1,232 bytes.
const EDNS: [u8; 11] = [0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 0];

/// A query for the IPv4 address of a random name under `example.`, without EDNS.
pub fn plain_query() -> Vec<u8> {
    let label: Vec<u8> = (0..fastrand::u8(8..20)).map(|_| fastrand::u8(b'a'..=b'z')).collect();
    let id = fastrand::u16(..).to_be_bytes();
    // Recursion is desired, and there is one question.
    let header = [id[0], id[1], 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    [&header[..], &[label.len() as u8], &label, b"\x07example\0", &[0, 1, 0, 1]].concat()
}

/// Like [`plain_query`], with EDNS as resolvers send it.
pub fn query() -> Vec<u8> {
    let mut query = plain_query();
    query[11] = 1;
    query.extend(EDNS);
    query
}

#[derive(Debug)]
pub struct Answer(pub Vec<u8>);

impl Answer {
    /// Accepts only a message that is marked as an answer, and has the query's id.
    fn to(query: &[u8], message: &[u8]) -> io::Result<Self> {
        match message.len() >= 12 && message[..2] == query[..2] && message[2] & 0x80 != 0 {
            true => Ok(Self(message.to_vec())),
            false => Err(io::Error::other(format!("{message:?} does not answer {query:?}"))),
        }
    }

    pub fn is_truncated(&self) -> bool {
        self.0[2] & 2 != 0
    }

    /// Whether it holds the address that the servers give to every name under `example.`.
    pub fn has_address(&self) -> bool {
        !self.is_truncated() && self.0.windows(6).any(|record| record == [0, 4, 192, 0, 2, 1])
    }
}

/// Sends a query once, from a new port.
pub fn ask_over_udp(
    source: IpAddr,
    server: SocketAddr,
    query: &[u8],
    timeout: Duration,
) -> io::Result<Answer> {
    let socket = UdpSocket::bind((source, 0))?;
    socket.set_read_timeout(Some(timeout))?;
    socket.connect(server)?;
    socket.send(query)?;
    let mut message = [0; 4096];
    let length = socket.recv(&mut message)?;
    Answer::to(query, &message[..length])
}

pub fn ask_over_tcp(source: IpAddr, server: SocketAddr, query: &[u8]) -> io::Result<Answer> {
    let mut stream = connect_from(source, server)?;
    stream.write_all(&[&(query.len() as u16).to_be_bytes(), query].concat())?;
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message)?;
    Answer::to(query, &message)
}
