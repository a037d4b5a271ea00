//! Catches SIGINT and SIGTERM, so that `top` and `capture` can exit cleanly.

use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};

/// From this call on, SIGINT and SIGTERM complete the future instead of ending the process.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let listen = |kind| {
        signal(kind).map_err(|cause| Failure::Failed(format!("cannot handle signals: {cause}")))
    };
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
