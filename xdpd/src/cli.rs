//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};

/// XDP daemon that filters, steers and forwards packets, and accounts for each one.
///
/// Stopping or killing it leaves the policy in force. SIGHUP reloads the config file.
#[derive(Parser)]
#[command(name = "xdpd", version, after_help = "Example:\n  xdpd --check --config ./xdpd.toml")]
pub struct Cli {
    /// The config file; absent at the default path means an empty policy
    #[arg(long, env = "XDPD_CONFIG", value_name = "FILE", default_value = crate::config::DEFAULT_PATH)]
    pub config: PathBuf,

    /// The API's Unix socket; whoever is in its group may change the policy
    #[arg(long, env = "XDPD_SOCKET", value_name = "PATH", default_value = xdpd_proto::DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// Where the runtime layer and the last good policy are stored
    #[arg(long, env = "XDPD_STATE_DIR", value_name = "DIR", default_value = "/var/lib/xdpd")]
    pub state_dir: PathBuf,

    /// Where links and maps are pinned, on a BPF filesystem
    #[arg(long, env = "XDPD_PIN_DIR", value_name = "DIR", default_value = "/sys/fs/bpf/xdpd")]
    pub pin_dir: PathBuf,

    /// Where /metrics is served
    #[arg(long, env = "XDPD_METRICS_ADDR", value_name = "ADDR|off")]
    #[arg(default_value = "127.0.0.1:9737", value_parser = metrics_address)]
    pub metrics_addr: MetricsAddress,

    /// The form of the log on standard error
    #[arg(long, env = "XDPD_LOG_FORMAT", value_enum, default_value = "text")]
    pub log_format: LogFormat,

    /// Check the config and its lists, and exit; needs no privileges
    #[arg(long, conflicts_with = "cleanup")]
    pub check: bool,

    /// With --check, where relative paths start, instead of the config's folder
    #[arg(long, value_name = "DIR", requires = "check")]
    pub base_dir: Option<PathBuf>,

    /// With the daemon stopped, detach everything, remove the pins, and exit
    #[arg(long)]
    pub cleanup: bool,

    /// With --cleanup, remove the stored state too
    #[arg(long, requires = "cleanup")]
    pub purge: bool,

    /// With the daemon stopped, put back the state and the config from `xdpctl backup`, and exit
    #[arg(long, value_name = "FILE", conflicts_with_all = ["check", "cleanup"])]
    pub restore: Option<PathBuf>,

    /// Write the man page and shell completions into a folder, for packaging
    #[arg(long, value_name = "DIR", hide = true)]
    pub generate_docs: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy)]
pub struct MetricsAddress(pub Option<SocketAddr>);

fn metrics_address(text: &str) -> Result<MetricsAddress, &'static str> {
    let address = (text != "off").then(|| text.parse()).transpose();
    address.map(MetricsAddress).map_err(|_| "give an address and port like 127.0.0.1:9737, or off")
}
