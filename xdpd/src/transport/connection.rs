//! A client's connection. It counts against a limit, and times out if the client goes silent.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tonic::transport::server::Connected;

/// The other end of a connection.
#[derive(Clone)]
pub enum Peer {
    /// A client of the Unix socket. Anyone who can open the socket has full access.
    Local {
        uid: u32,
        pid: Option<i32>,
    },
    Remote {
        chain: Arc<[CertificateDer<'static>]>,
    },
}

pub const PING_INTERVAL: Duration = Duration::from_secs(20);
/// Read timeouts. A live client sends its HTTP/2 preface at once, and later answers the pings.
const FIRST_SILENCE: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(60);

pub trait Io: AsyncRead + AsyncWrite + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + 'static> Io for T {}

pub struct Connection {
    io: Pin<Box<dyn Io>>,
    peer: Peer,
    deadline: Pin<Box<Sleep>>,
    _permit: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(io: impl Io, peer: Peer, permit: OwnedSemaphorePermit) -> Self {
        Self { io: Box::pin(io), peer, deadline: Box::pin(sleep(FIRST_SILENCE)), _permit: permit }
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Poll::Ready(read) = self.io.as_mut().poll_read(context, buffer) {
            self.deadline.as_mut().reset(Instant::now() + SILENCE);
            return Poll::Ready(read);
        }
        ready!(self.deadline.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(context)
    }
}
