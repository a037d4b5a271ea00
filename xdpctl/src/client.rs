//! Connects to the daemon.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use tonic::Code;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use xdpd_policy::Session;
use xdpd_proto::v1::GetStatusRequest;
use xdpd_proto::v1::xdpd_client::XdpdClient;

use crate::failure::{Failure, Result, root_cause};
use crate::ssh;

pub type Client = XdpdClient<Channel>;

const TIMEOUT: Duration = Duration::from_secs(10);
/// One rule may be as large as a whole config file.
const MAX_MESSAGE_BYTES: usize = 256 << 20;

#[derive(Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct Address {
    /// The daemon's Unix socket
    #[arg(long, global = true, env = "XDPD_SOCKET", value_name = "PATH")]
    #[arg(default_value = xdpd_proto::DEFAULT_SOCKET)]
    socket: PathBuf,

    /// Connect over TCP instead of the socket; needs --cert, --key and --ca
    #[arg(long, global = true, value_name = "HOST:PORT")]
    server: Option<String>,

    /// This client's certificate, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    cert: Option<PathBuf>,

    /// This client's private key
    #[arg(long, global = true, value_name = "FILE")]
    key: Option<PathBuf>,

    /// The authority that signed the server's certificate
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
}

impl Address {
    /// The caller's SSH session. `None` with `--server`, since the daemon is then on another host.
    pub fn ssh_session(&self) -> Option<Session> {
        self.server.is_none().then(ssh::session).flatten()
    }

    /// Connects, and refuses an older daemon. An older daemon would silently ignore the request
    /// fields that it does not know, and so do something other than what was meant.
    pub async fn connect_to_current(&self) -> Result<Client> {
        let mut client = self.connect().await?;
        let daemon = client.get_status(GetStatusRequest {}).await?.into_inner().version;
        let own = env!("CARGO_PKG_VERSION");
        if major_and_minor(&daemon) < major_and_minor(own) {
            let cause = format!(
                "xdpd {daemon} is older than this xdpctl {own}, and could misread the request; \
                 upgrade xdpd and restart it"
            );
            return Err(Failure::Refused(Code::Unimplemented, cause));
        }
        Ok(client)
    }

    pub async fn connect(&self) -> Result<Client> {
        let (endpoint, shown) = match (&self.server, &self.cert, &self.key, &self.ca) {
            (Some(server), Some(cert), Some(key), Some(ca)) => {
                (remote(server, cert, key, ca)?, server.clone())
            }
            (None, None, None, None) => (local(&self.socket)?, self.socket.display().to_string()),
            _ => return Err(Failure::Usage("--server, --cert, --key and --ca go together".into())),
        };
        // Keep-alive pings distinguish a daemon that is busy with a long load from one that hangs.
        let endpoint = endpoint
            .connect_timeout(TIMEOUT)
            .http2_keep_alive_interval(TIMEOUT)
            .keep_alive_timeout(TIMEOUT);
        let channel = endpoint.connect().await.map_err(|error| {
            let cause = root_cause(&error);
            let advice = match cause.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
                Some(ErrorKind::PermissionDenied) => "; run as root, or join the socket's group",
                Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => "; is it running?",
                _ => "",
            };
            Failure::Unreachable(format!("cannot reach xdpd at {shown}: {cause}{advice}"))
        })?;
        Ok(XdpdClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }
}

/// Only the major and minor version matter, because a patch release adds no API fields.
fn major_and_minor(version: &str) -> Vec<Option<u64>> {
    version.split('.').take(2).map(|number| number.parse().ok()).collect()
}

fn local(socket: &Path) -> Result<Endpoint> {
    Endpoint::from_shared(format!("unix:{}", socket.display()))
        .map_err(|_| Failure::Usage(format!("{} cannot be a socket", socket.display())))
}

fn remote(server: &str, cert: &Path, key: &Path, ca: &Path) -> Result<Endpoint> {
    let read = |path| std::fs::read(path).map_err(|cause| Failure::cannot("read", path, cause));
    let malformed = || Failure::Usage(format!("--server takes HOST:PORT, not {server:?}"));
    let (host, port) = server.rsplit_once(':').ok_or_else(malformed)?;
    port.parse::<u16>().map_err(|_| malformed())?;
    let tls = ClientTlsConfig::new()
        .domain_name(host.trim_matches(['[', ']']))
        .ca_certificate(Certificate::from_pem(read(ca)?))
        .identity(Identity::from_pem(read(cert)?, read(key)?));
    let endpoint = Endpoint::from_shared(format!("https://{server}")).map_err(|_| malformed())?;
    endpoint.tls_config(tls).map_err(|error| {
        Failure::Failed(format!("cannot use --cert, --key and --ca: {}", root_cause(&error)))
    })
}
