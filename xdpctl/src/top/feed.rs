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

pub enum News {
    Rates(Box<Rates>),
    Disconnected,
}

/// It ends after the readings that were asked for.
pub type Feed = mpsc::Receiver<News>;

/// Only the first connection must succeed.
pub async fn start(address: Address, arguments: TopArgs) -> Result<Feed> {
    let interval_ms = arguments.interval.as_millis() as u32;
    let mut stream = watch(&address, interval_ms).await?;
    let (news, feed) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut before = None;
        let mut left = arguments.count.unwrap_or(u64::MAX);
        while left > 0 {
            if let Ok(Some(now)) = stream.message().await {
                if let Some(rates) = before.and_then(|before| Rates::between(&before, &now)) {
                    let _ = news.send(News::Rates(rates.into())).await;
                    left -= 1;
                }
                before = Some(now);
            } else {
                let _ = news.send(News::Disconnected).await;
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
