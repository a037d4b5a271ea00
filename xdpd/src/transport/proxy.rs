//! Takes the HTTP client's proxy from the environment, and decides which hosts bypass it.
//!
//! ureq can read these variables itself, but it connects directly when it cannot parse one, and
//! its `NO_PROXY` knows neither subdomains nor prefixes.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;

use ureq::http::{Request, Response};
use ureq::middleware::{Middleware, MiddlewareNext};
use ureq::{Body, Proxy, RequestExt, SendBody};
use xdpd_lists::{Block, Prefix};

/// The first variable that is set applies to every URL, whatever its scheme.
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];
const NO_PROXY_VARIABLES: [&str; 2] = ["NO_PROXY", "no_proxy"];

pub struct ProxySettings {
    /// The name of the variable that is set. No message shows its value, which may hold a password.
    variable: &'static str,
    /// `None` if the value is not a proxy that xdpd can use.
    pub proxy: Option<Proxy>,
    no_proxy: String,
}

impl ProxySettings {
    /// `None` if no proxy is set. An empty variable counts as not set.
    pub fn read(environment: impl Fn(&'static str) -> Option<OsString>) -> Option<Self> {
        let first_set = |names: &[&'static str]| {
            names.iter().find_map(|&name| {
                let value = environment(name)?.to_string_lossy().trim().to_owned();
                (!value.is_empty()).then_some((name, value))
            })
        };
        let (variable, url) = first_set(&PROXY_VARIABLES)?;
        let no_proxy = first_set(&NO_PROXY_VARIABLES).map(|(_, hosts)| hosts).unwrap_or_default();
        Some(Self { variable, proxy: Proxy::new(&url).ok().filter(has_host_and_port), no_proxy })
    }

    fn is_bypassed_for(&self, host: &str) -> bool {
        let host = bare_host(host);
        self.no_proxy.split([',', ' ', '\t']).any(|entry| covers(&bare_host(entry), &host))
    }
}

/// The client is built with the proxy. This middleware removes the proxy for the hosts in
/// `NO_PROXY`, and fails every other request if the proxy is unusable.
impl Middleware for ProxySettings {
    fn handle(
        &self,
        request: Request<SendBody>,
        next: MiddlewareNext,
    ) -> Result<Response<Body>, ureq::Error> {
        let variable = self.variable;
        if self.is_bypassed_for(request.uri().host().unwrap_or_default()) {
            let config = request.middleware_config().ok_or(ureq::Error::ConnectionFailed)?;
            return next.handle(config.proxy(None).build());
        }
        if self.proxy.is_none() {
            return Err(ureq::Error::Io(io::Error::other(format!(
                "{variable} is not a proxy that xdpd can use; write it like \
                 http://proxy.example:3128 or socks5h://proxy.example:1080"
            ))));
        }
        next.handle(request).map_err(|error| match error {
            ureq::Error::Io(cause) => {
                let message = format!("{cause}, through the proxy in {variable}");
                ureq::Error::Io(io::Error::new(cause.kind(), message))
            }
            other => other,
        })
    }
}

/// Rejects a mistyped port, which ureq would silently replace with the default port.
fn has_host_and_port(proxy: &Proxy) -> bool {
    let has_valid_port = proxy.uri().authority().is_some_and(|authority| {
        authority.port().is_some() || authority.as_str().ends_with(authority.host())
    });
    !proxy.host().is_empty() && has_valid_port
}

/// Lowercases a host, and strips the brackets of an IPv6 address and a name's final dot.
fn bare_host(host: &str) -> String {
    host.replace(['[', ']'], "").trim_end_matches('.').to_ascii_lowercase()
}

/// Whether one entry of `NO_PROXY` covers a host. As in curl, a name covers its subdomains, a
/// prefix covers its addresses, and no name is resolved. `*.example` and `10.*` work too.
fn covers(entry: &str, host: &str) -> bool {
    if let Some(end) = entry.strip_prefix('*') {
        return host.ends_with(end);
    }
    if let Some(start) = entry.strip_suffix('*') {
        return host.starts_with(start);
    }
    if let Ok(address) = host.parse::<IpAddr>() {
        let has_address = |prefix: Prefix| prefix.contains(address.into());
        return entry.parse::<Block>().is_ok_and(|block| block.prefixes().any(has_address));
    }
    let domain = entry.trim_start_matches('.');
    let subdomain = host.strip_suffix(domain).filter(|_| !domain.is_empty());
    subdomain.is_some_and(|subdomain| subdomain.is_empty() || subdomain.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> Option<ProxySettings> {
        ProxySettings::read(|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn no_proxy_covers_subdomains_and_prefixes_and_nothing_else() {
        for (no_proxy, direct, proxied) in [
            ("corp.example", "corp.example a.b.CORP.example corp.example.", "notcorp.example"),
            (".Corp.Example.", "corp.example lists.corp.example", "corp.example.org"),
            ("*.corp.example", "lists.corp.example", "notcorp.example"),
            ("127.0.0.0/8", "127.0.0.1 127.9.9.9", "128.0.0.1 localhost [::1]"),
            ("192.0.2.7/24, 10.*", "192.0.2.200 10.1.2.3", "192.0.3.1 110.1.2.3"),
            ("[::1],2001:db8::/32", "[::1] [2001:DB8::7]", "[2001:db9::7]"),
            ("a.example b.example,,", "a.example b.example", "c.example"),
            ("2.1,.", "", "192.0.2.1 lists.example"),
            ("*", "lists.example 192.0.2.1 [::1]", ""),
            ("", "", "localhost 127.0.0.1"),
        ] {
            let settings =
                settings(&[("ALL_PROXY", "proxy:3128"), ("no_proxy", no_proxy)]).unwrap();
            for (hosts, expected) in [(direct, true), (proxied, false)] {
                for host in hosts.split_whitespace() {
                    assert_eq!(settings.is_bypassed_for(host), expected, "{host} in {no_proxy}");
                }
            }
        }
    }

    #[test]
    fn the_first_variable_that_is_set_decides_even_if_it_is_unusable() {
        let host = |first: &str| {
            let settings = settings(&[("HTTP_PROXY", "http://second"), ("ALL_PROXY", first)]);
            settings.unwrap().proxy.map(|proxy| proxy.host().to_owned())
        };
        for usable in ["first:3128", " http://me:p%40ss@first:3128/\r", "SOCKS5H://first"] {
            assert_eq!(host(usable).as_deref(), Some("first"), "{usable}");
        }
        assert_eq!(host("").as_deref(), Some("second"));
        for unusable in ["ftp://first", "http://", "http://:80", "first:99999", "a b", "\"a:1\""] {
            assert_eq!(host(unusable), None, "{unusable}");
        }
        assert!(settings(&[("NO_PROXY", "*"), ("https_proxy", "")]).is_none());
    }
}
