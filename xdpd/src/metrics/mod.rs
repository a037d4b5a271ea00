//! Serves /metrics. A scrape reads a snapshot and the BPF maps, and never waits for the engine.

mod families;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use xdpd_policy::error::{Context, Result, error};

use crate::daemon::Daemon;
use crate::report;
use crate::services::supervisor::Service;
use crate::transport::{self, ConnectionLimiter};

/// More rules than this would be too many series for Prometheus. The API lists every rule.
const MAX_RULES: usize = 1000;
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

pub struct Metrics {
    daemon: Arc<Daemon>,
    address: SocketAddr,
    /// Yields the listener once the port is open. The service's first run takes this future.
    opening: Mutex<Option<BoxFuture<'static, TcpListener>>>,
    /// The highest `unconfirmed` and `xsk` shown so far. Each is a difference of two counters and
    /// can dip, which Prometheus would take for a reset. The lock also serialises scrapes.
    highest: Mutex<HashMap<String, (u64, u64)>>,
}

fn listen(daemon: &Daemon, address: SocketAddr) -> BoxFuture<'static, TcpListener> {
    Box::pin(daemon.listeners.open("the metrics' port", move || {
        transport::bind_tcp(address).and_then(TcpListener::from_std).map_err(|cause| {
            error!(Failed, "cannot serve metrics on {address}: {cause}; see --metrics-addr")
        })
    }))
}

impl Service for Metrics {
    const NAME: &str = "metrics";

    async fn run(self: Arc<Self>) -> Result<()> {
        let opening = self.opening.lock().take();
        let listener = opening.unwrap_or_else(|| listen(&self.daemon, self.address)).await;
        let mut clients = ConnectionLimiter::new(MAX_CONNECTIONS, CONNECTION_TIME);
        loop {
            let (stream, _) = transport::accept(|| listener.accept()).await;
            let metrics = self.clone();
            let service = service_fn(move |request| respond(metrics.clone(), request));
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).max_buf_size(16 << 10);
            clients.admit(http.serve_connection(TokioIo::new(stream), service));
        }
    }
}

async fn respond(
    metrics: Arc<Metrics>,
    request: Request<Incoming>,
) -> hyper::http::Result<Response<Full<Bytes>>> {
    let (status, text) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => {
            let page = tokio::task::spawn_blocking(move || metrics.scrape()).await;
            match page.context("the scrape stopped").flatten() {
                Ok(page) => (StatusCode::OK, page),
                Err(cause) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{cause}\n")),
            }
        }
        (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into()),
        _ => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    Response::builder().status(status).header(CONTENT_TYPE, kind).body(Full::from(text))
}

impl Metrics {
    /// Tries to open the port at once, so that a failure is known before the daemon is ready.
    pub fn open(daemon: &Arc<Daemon>, address: SocketAddr) -> Self {
        let opening = Mutex::new(Some(listen(daemon, address)));
        Self { daemon: daemon.clone(), address, opening, highest: Mutex::default() }
    }

    fn scrape(&self) -> Result<String> {
        let mut highest = self.highest.lock();
        let snapshot = self.daemon.engine.snapshot();
        let guards = snapshot.policy.guard_rules();
        let runtime = guards..snapshot.policy.first_of_file();
        let file_first = (runtime.end..snapshot.policy.rules.len()).chain(runtime);
        let mut stats = report::stats(&snapshot, (0..guards).chain(file_first.take(MAX_RULES)))?;
        for interface in &mut stats.interfaces {
            let shown = highest.get(&interface.name).copied().unwrap_or_default();
            interface.unconfirmed = interface.unconfirmed.max(shown.0);
            interface.xsk = interface.xsk.max(shown.1);
        }
        let shown = stats.interfaces.iter();
        *highest = shown.map(|nic| (nic.name.clone(), (nic.unconfirmed, nic.xsk))).collect();
        let guard = self.daemon.services.guard.status(&snapshot);
        families::render(&stats, &self.daemon.status(), &guard).context("cannot write the metrics")
    }
}
