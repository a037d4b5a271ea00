//! Runs asynchronous clients or servers on a thread of their own.

use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

/// Every client and server stops after this time, even if its test hangs.
pub(super) const MAX_RUN: Duration = Duration::from_secs(1200);

/// Dropping this value ends the thread, with all that it has spawned.
pub(super) struct Task {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Task {
    /// Starts `work` in the calling thread's namespace.
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                tokio::spawn(work);
                let _ = timeout(MAX_RUN, stopped).await;
            });
        });
        Self { stop: Some(stop), thread: Some(thread) }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        drop(self.stop.take());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
