//! The flags of interfaces, pools and forwards. One that is left out keeps its value.

use clap::Args;
use xdpd_proto::v1::{ForwardSettings, InterfaceSettings, PoolSettings};

#[derive(Args)]
pub struct InterfaceArgs {
    /// auto (native, else generic), native or generic
    #[arg(long)]
    mode: Option<String>,
    /// What a packet gets if no rule matches
    #[arg(long, value_name = "ACTION")]
    default: Option<String>,
    /// What a frame gets that would hide from the rules
    #[arg(long, value_name = "ACTION")]
    malformed: Option<String>,
    /// What ARP, neighbour discovery, MLD and LACP get in place of a drop
    #[arg(long, value_name = "ACTION")]
    neighbors: Option<String>,
    /// Whether banned sources are dropped here
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    block: Option<bool>,
    /// Whether the NIC accepts frames for other hosts
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    promiscuous: Option<bool>,
}

impl From<InterfaceArgs> for InterfaceSettings {
    fn from(args: InterfaceArgs) -> Self {
        let InterfaceArgs { mode, default, malformed, neighbors, block, promiscuous } = args;
        Self { mode, default, malformed, neighbors, block, promiscuous }
    }
}

#[derive(Args)]
pub struct PoolArgs {
    /// Like 2-5,8
    #[arg(long, value_name = "LIST")]
    cpus: Option<String>,
    /// Frames that may wait for each CPU
    #[arg(long, value_name = "N")]
    queue_size: Option<u32>,
    /// flow, src or round-robin
    #[arg(long)]
    balance: Option<String>,
}

impl From<PoolArgs> for PoolSettings {
    fn from(PoolArgs { cpus, queue_size, balance }: PoolArgs) -> Self {
        Self { cpus, queue_size, balance }
    }
}

#[derive(Args)]
pub struct ForwardArgs {
    /// The egress devices
    #[arg(long, value_name = "A,B")]
    devices: Vec<String>,
    /// flow
    #[arg(long)]
    balance: Option<String>,
}

impl From<ForwardArgs> for ForwardSettings {
    fn from(ForwardArgs { devices, balance }: ForwardArgs) -> Self {
        Self { devices, balance }
    }
}
