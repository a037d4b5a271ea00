//! Watches the counters, and connects again whenever the daemon goes away.

use std::time::Duration;

use tokio::sync::mpsc;
use tonic::Streaming;
use xdpd_proto::v1::{Stats, WatchStatsRequest};

use super::rates::Rates;
use crate::cli::TopArgs;
use crate::client::Address;
use crate::failure::Result;

const RETRY: Duration = Duration::from_millis(500);

pub enum Update {
    Rates(Box<Rates>),
    Disconnected,
}

/// The channel closes after the number of readings that was asked for.
pub type Feed = mpsc::Receiver<Update>;

/// Fails if the first connection fails. After that, a background task reconnects as needed.
pub async fn start(address: Address, arguments: TopArgs) -> Result<Feed> {
    let interval_ms = arguments.interval.as_millis() as u32;
    let mut stream = watch(&address, interval_ms).await?;
    let (update, feed) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut before = None;
        let mut left = arguments.count.unwrap_or(u64::MAX);
        while left > 0 {
            if let Ok(Some(now)) = stream.message().await {
                if let Some(rates) = before.and_then(|before| Rates::between(&before, &now)) {
                    let _ = update.send(Update::Rates(rates.into())).await;
                    left -= 1;
                }
                before = Some(now);
            } else {
                let _ = update.send(Update::Disconnected).await;
                (before, stream) = (None, reconnect(&address, interval_ms).await);
            }
        }
    });
    Ok(feed)
}

async fn watch(address: &Address, interval_ms: u32) -> Result<Streaming<Stats>> {
    let request =
        WatchStatsRequest { rules: true, interval_ms, dropped_sources: true, traffic: true };
    Ok(address.connect().await?.watch_stats(request).await?.into_inner())
}

async fn reconnect(address: &Address, interval_ms: u32) -> Streaming<Stats> {
    loop {
        tokio::time::sleep(RETRY).await;
        if let Ok(stream) = watch(address, interval_ms).await {
            return stream;
        }
    }
}
