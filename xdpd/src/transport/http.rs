//! The HTTP client of the feeds, of CrowdSec and of the webhook.

use std::time::Duration;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

use super::proxy::ProxySettings;
use super::tls;

/// A client that uses the proxy in the environment, except for the hosts in `NO_PROXY`.
pub fn client(timeout: Duration) -> ConfigBuilder<AgentScope> {
    let client = direct_client(timeout);
    match ProxySettings::read(std::env::var_os) {
        Some(settings) => client.proxy(settings.proxy.clone()).middleware(settings),
        None => client,
    }
}

/// A client that uses no proxy. It follows no redirect, and treats no HTTP status as an error.
pub fn direct_client(timeout: Duration) -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(tls::provider());
    Agent::config_builder()
        .proxy(None)
        .tls_config(tls.build())
        .timeout_global(Some(timeout))
        .timeout_resolve(Some(Duration::from_secs(15)))
        .timeout_connect(Some(Duration::from_secs(15)))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("xdpd/", env!("CARGO_PKG_VERSION")))
}

/// Describes an error without quoting the URL, which may hold a token.
pub fn describe(error: ureq::Error) -> String {
    match error {
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => "the URL cannot be requested".into(),
        ureq::Error::Io(cause) => cause.to_string(),
        other => other.to_string(),
    }
}
