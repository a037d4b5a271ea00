//! The API's TCP listener, which always requires mutual TLS.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tonic::Status;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use xdpd_policy::error::{Context, Error, Result, error, quoted};
use xdpd_policy::{ApiConfig, Client};

use super::connection::{Connection, Peer};
use super::limiter::{self, ConnectionLimiter};
use super::listeners;
use crate::logging::note_problem;

/// The limit is per client, so that no client can shut another out.
const MAX_CONNECTIONS: usize = 64;
const MAX_HANDSHAKES: usize = 128;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// The certificates and the allowed clients, as loaded from one version of the config.
pub struct TlsSettings {
    config: ApiConfig,
    acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl TlsSettings {
    pub fn load(config: &ApiConfig) -> Result<Self> {
        let blame = |key: &'static str, path: &Path| {
            let path = path.display().to_string();
            move |cause: &dyn std::fmt::Display| {
                error!(Invalid, "cannot use {path} as the API's {key}: {cause}").at(&["api", key])
            }
        };
        let certificates = |path: &Path| {
            let all: Vec<_> = CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?;
            if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) }
        };
        let (bad_ca, bad_key) = (blame("client_ca", &config.client_ca), blame("key", &config.key));
        let provider = provider();
        let mut roots = RootCertStore::empty();
        for root in certificates(&config.client_ca).map_err(|cause| bad_ca(&cause))? {
            roots.add(root).map_err(|cause| bad_ca(&cause))?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .build()
            .map_err(|cause| bad_ca(&cause))?;
        let chain =
            certificates(&config.cert).map_err(|cause| blame("cert", &config.cert)(&cause))?;
        let key = PrivateKeyDer::from_pem_file(&config.key).map_err(|cause| bad_key(&cause))?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .context("TLS is not available")?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain, key)
            .map_err(|cause| bad_key(&cause))?;
        server.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { config: config.clone(), acceptor: Arc::new(server).into(), verifier })
    }

    fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<Client, Status> {
        let refuse = |cause: &dyn std::fmt::Display| Status::unauthenticated(cause.to_string());
        let (own, issuers) = chain.split_first().ok_or_else(|| refuse(&"no certificate"))?;
        let verified = self.verifier.verify_client_cert(own, issuers, UnixTime::now());
        verified.map_err(|cause| refuse(&cause))?;
        let subject =
            Certificate::from_der(own).map_err(|cause| refuse(&cause))?.tbs_certificate.subject;
        let attributes = subject.0.iter().flat_map(|part| part.0.iter());
        let common_names: Vec<_> =
            attributes.filter(|attribute| attribute.oid == COMMON_NAME).collect();
        let whole = subject.to_string();
        let is_theirs = |client: &&Client| {
            client.subject == whole
                || matches!(common_names[..], [only] if only.value.value() == client.subject.as_bytes())
        };
        let refusal = || format!("{} is not among the clients under [api]", quoted(&whole));
        let client = self.config.clients.iter().find(is_theirs).cloned();
        client.ok_or_else(|| Status::permission_denied(refusal()))
    }
}

/// The TLS settings and listener that a reload has prepared, to use once its policy is in force.
pub struct Prepared {
    trust: Option<Arc<TlsSettings>>,
    listener: Option<Result<TcpListener>>,
}

#[derive(Default)]
struct Active {
    trust: Option<Arc<TlsSettings>>,
    listener: Option<(SocketAddr, AbortHandle)>,
    problem: Option<String>,
    permits: HashMap<String, Arc<Semaphore>>,
}

#[derive(Clone)]
pub struct TlsListener {
    active: Arc<Mutex<Active>>,
    connections: mpsc::Sender<Connection>,
    runtime: tokio::runtime::Handle,
}

impl TlsListener {
    pub fn new(connections: mpsc::Sender<Connection>, runtime: tokio::runtime::Handle) -> Self {
        Self { active: Arc::default(), connections, runtime }
    }

    pub fn problem(&self) -> Option<String> {
        self.active.lock().problem.clone()
    }

    pub fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<Client, Status> {
        let trust = self.active.lock().trust.clone();
        trust.ok_or_else(|| Status::unauthenticated("the API over TCP is off"))?.identify(chain)
    }

    /// Reads the certificates and opens the port, so that a reload can fail before it changes
    /// anything. A failed bind is no error if the `running` config is waiting for the same address.
    pub fn prepare(
        &self,
        config: Option<&ApiConfig>,
        running: Option<&ApiConfig>,
    ) -> Result<Prepared> {
        let Some(config) = config else { return Ok(Prepared { trust: None, listener: None }) };
        let trust = Some(Arc::new(TlsSettings::load(config)?));
        // Do not bind if we already listen on this port: our own listener could be in the way.
        let open = self.active.lock().listener.as_ref().map(|(address, _)| address.port());
        match (open != Some(config.listen.port())).then(|| bind(config.listen)) {
            Some(Err(cause)) if running.is_none_or(|old| old.listen != config.listen) => Err(cause),
            listener => Ok(Prepared { trust, listener }),
        }
    }

    pub fn switch(&self, prepared: Prepared) {
        let mut active = self.active.lock();
        let wanted = prepared.trust.as_ref().map(|trust| trust.config.listen);
        active.trust = prepared.trust;
        if let Some((_, task)) = active.listener.take_if(|(address, _)| Some(*address) != wanted) {
            task.abort();
        }
        let listener = prepared.listener.transpose();
        note_problem(&mut active.problem, listener.as_ref().err().map(Error::to_string));
        if let Some((address, listener)) = wanted.zip(listener.ok().flatten()) {
            let task = self.runtime.spawn(self.clone().accept(listener));
            active.listener = Some((address, task.abort_handle()));
        }
    }

    /// Applies `config` unless it is active. Needed after a rollback, and while the bind fails.
    pub fn follow(&self, config: Option<&ApiConfig>) {
        let is_current = {
            let active = self.active.lock();
            active.trust.as_ref().map(|trust| &trust.config) == config
                && active.listener.is_some() == config.is_some()
        };
        if is_current {
            return;
        }
        match self.prepare(config, config) {
            Ok(prepared) => self.switch(prepared),
            Err(cause) => {
                let mut active = self.active.lock();
                note_problem(&mut active.problem, Some(cause.message));
                // The clients of a config that is no longer in force must not stay allowed.
                active.trust = None;
            }
        }
    }

    async fn accept(self, listener: TcpListener) {
        let Ok(listener) = tokio::net::TcpListener::from_std(listener) else { return };
        let mut handshakes = ConnectionLimiter::new(MAX_HANDSHAKES, HANDSHAKE_TIME);
        loop {
            let (stream, _) = limiter::accept(|| listener.accept()).await;
            handshakes.admit(self.clone().handshake(stream));
        }
    }

    async fn handshake(self, stream: TcpStream) -> Option<()> {
        let trust = self.active.lock().trust.clone()?;
        stream.set_nodelay(true).ok()?;
        let stream = trust.acceptor.accept(stream).await.ok()?;
        let chain: Arc<[_]> = stream.get_ref().1.peer_certificates()?.into();
        let log = |why: &Status| tracing::warn!("refused a connection: {}", why.message());
        let client = trust.identify(&chain).inspect_err(log).ok()?;
        let fresh = || Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let permits =
            self.active.lock().permits.entry(client.subject).or_insert_with(fresh).clone();
        let permit = permits.try_acquire_owned().ok()?;
        self.connections.send(Connection::new(stream, Peer::Remote { chain }, permit)).await.ok()
    }
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    listeners::bind_tcp(address)
        .context(format_args!("cannot listen on {address}"))
        .map_err(|cause| cause.at(&["api", "listen"]))
}

#[allow(
    deprecated,
    reason = "its successor needs a much longer C build; docs/api.md states the limit"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}
