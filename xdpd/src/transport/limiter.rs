//! Limits concurrent connections that have not authenticated yet.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

/// At the limit the oldest connection is closed, so slow clients cannot keep a quick one out.
pub struct ConnectionLimiter {
    tasks: VecDeque<AbortHandle>,
    max: usize,
    time_limit: Duration,
}

impl ConnectionLimiter {
    pub fn new(max: usize, time_limit: Duration) -> Self {
        Self { tasks: VecDeque::new(), max, time_limit }
    }

    pub fn admit(&mut self, work: impl Future<Output: Send> + Send + 'static) {
        self.tasks.retain(|task| !task.is_finished());
        if self.tasks.len() >= self.max {
            self.tasks.pop_front().inspect(|oldest| oldest.abort());
        }
        self.tasks.push_back(tokio::spawn(timeout(self.time_limit, work)).abort_handle());
    }
}

/// Waits for a connection, and retries errors: running out of descriptors is only temporary.
pub async fn accept<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}
