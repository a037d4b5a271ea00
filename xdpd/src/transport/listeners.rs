//! Opens listeners once the filter is on, and keeps retrying those that fail.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{info, warn};
use xdpd_policy::error::{Result, one_line};

const RETRY: Duration = Duration::from_secs(1);

/// The error of each listener that is not open yet.
#[derive(Clone, Default)]
pub struct Listeners(Arc<Mutex<BTreeMap<&'static str, String>>>);

impl Listeners {
    pub fn problems(&self) -> Vec<String> {
        self.0.lock().values().cloned().collect()
    }

    /// Binds at once, so that a failure is known before "ready". The future retries a failed bind.
    pub fn open<T, F: FnMut() -> Result<T>>(
        &self,
        name: &'static str,
        mut bind: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let this = self.clone();
        let mut listener = this.note(name, bind());
        async move {
            loop {
                if let Some(listener) = listener {
                    return listener;
                }
                tokio::time::sleep(RETRY).await;
                listener = this.note(name, tokio::task::block_in_place(&mut bind));
            }
        }
    }

    fn note<T>(&self, name: &'static str, outcome: Result<T>) -> Option<T> {
        let mut problems = self.0.lock();
        match &outcome {
            Ok(_) => drop(problems.remove(name).inspect(|_| info!("{name} is open now"))),
            Err(cause) => {
                let problem = format!("{cause}. xdpd filters meanwhile, and keeps trying");
                if problems.insert(name, problem.clone()).is_some_and(|old| old != problem) {
                    warn!("{}", one_line(&problem));
                }
            }
        }
        outcome.ok()
    }
}

pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    TcpListener::bind(address)
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
}
