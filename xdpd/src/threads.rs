//! Starts the daemon's threads, and moves blocking work off the async runtime.

use xdpd_policy::error::{Context, Result};

/// Starts a thread that nobody joins. `name` shows in `top -H` and in panic messages.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).context("cannot start a thread")
}

/// Runs `work` on the runtime's pool for blocking calls. A panic becomes an error.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("a task stopped")?
}
