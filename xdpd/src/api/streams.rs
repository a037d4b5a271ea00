//! Streams in both directions, bounded in number and in how long the client may stall.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};
use xdpd_policy::error::Error;

use super::status::OrStatus;

const TIMEOUT: Duration = Duration::from_secs(30);

pub type Outgoing<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Limits how many calls of one kind run at once.
pub struct Permits {
    permits: Arc<Semaphore>,
    refusal: String,
}

impl Permits {
    pub fn new(max: usize, what: &str) -> Self {
        let refusal = format!("{max} {what} are running, which is the limit; try again shortly");
        Self { permits: Arc::new(Semaphore::new(max)), refusal }
    }

    pub fn take(&self) -> Result<OwnedSemaphorePermit, Status> {
        let permit = self.permits.clone().try_acquire_owned();
        permit.map_err(|_| Status::resource_exhausted(&self.refusal))
    }

    pub async fn wait(&self) -> Result<OwnedSemaphorePermit, Status> {
        let permit = timeout(TIMEOUT, self.permits.clone().acquire_owned()).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| Status::resource_exhausted(&self.refusal))
    }
}

/// Where a producer puts its messages.
pub struct Sink<T> {
    sender: mpsc::Sender<T>,
    stalled: bool,
}

impl<T> Sink<T> {
    /// Blocks. Returns false once the client has gone or stalled; the producer should then stop.
    pub fn send(&mut self, message: T) -> bool {
        let sent = Handle::current().block_on(self.sender.send_timeout(message, TIMEOUT));
        self.stalled = sent.is_err();
        !self.stalled
    }

    /// Sleeps for `time`. Returns false as soon as the client goes away.
    pub fn pause(&self, time: Duration) -> bool {
        Handle::current().block_on(async { timeout(time, self.sender.closed()).await.is_err() })
    }
}

/// Runs `produce` on a blocking thread. A stream that was cut short ends in an error.
pub fn outgoing<T: Send + 'static>(
    permit: OwnedSemaphorePermit,
    produce: impl FnOnce(&mut Sink<T>) -> Result<(), Error> + Send + 'static,
) -> Response<Outgoing<T>> {
    let (sender, messages) = mpsc::channel(2);
    let producer = tokio::task::spawn_blocking(move || {
        let (_permit, mut sink) = (permit, Sink { sender, stalled: false });
        produce(&mut sink).or_status()?;
        if sink.stalled { Err(stalled()) } else { Ok(()) }
    });
    let ending = producer.into_stream().filter_map(async |ended| {
        ended.unwrap_or_else(|cause| Err(Status::internal(cause.to_string()))).err().map(Err)
    });
    Response::new(Box::pin(ReceiverStream::new(messages).map(Ok).chain(ending)))
}

pub async fn next<T>(stream: &mut Streaming<T>) -> Result<Option<T>, Status> {
    timeout(TIMEOUT, stream.message()).await.map_err(|_| stalled())?
}

fn stalled() -> Status {
    Status::deadline_exceeded(format!("the client stalled for {} seconds", TIMEOUT.as_secs()))
}
