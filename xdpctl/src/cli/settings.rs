//! The flags of interfaces, pools and forwards. One that is left out keeps its value.

use clap::Args;
use xdpd_proto::v1::{ForwardSettings, GuardSettings, InterfaceSettings, PoolSettings};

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
    /// Defer NAPI this long, like 50us, so that redirects leave in bulks; or off
    #[arg(long, value_name = "TIME")]
    batching: Option<String>,
    /// Whether a reload fails while the interface is absent
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    required: Option<bool>,
}

impl From<InterfaceArgs> for InterfaceSettings {
    fn from(args: InterfaceArgs) -> Self {
        let InterfaceArgs {
            mode,
            default,
            malformed,
            neighbors,
            block,
            promiscuous,
            batching,
            required,
        } = args;
        Self { mode, default, malformed, neighbors, block, promiscuous, batching, required }
    }
}

#[derive(Args)]
struct Hashing {
    /// Whether the innermost flow of a tunnel is hashed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    tunnels: Option<bool>,
    /// The UDP ports that carry VXLAN
    #[arg(long, value_name = "PORTS")]
    vxlan_ports: Vec<String>,
}

#[derive(Args)]
pub struct PoolArgs {
    /// Like 2-5,8; or auto, for those near the NIC that do not serve its interrupts
    #[arg(long, value_name = "LIST")]
    cpus: Option<String>,
    /// Frames that may wait for each CPU
    #[arg(long, value_name = "N")]
    queue_size: Option<u32>,
    /// flow, src, round-robin or adaptive
    #[arg(long)]
    balance: Option<String>,
    /// With adaptive, the packets per second on each CPU above which one more is brought in
    #[arg(long, value_name = "N")]
    wake_rate: Option<u32>,
    /// For a packet whose queue is full: drop; or spill, to the emptiest, which may reorder its flow
    #[arg(long, value_name = "WAY")]
    overflow: Option<String>,
    /// Places in each queue that only rules with --priority may take
    #[arg(long, value_name = "N")]
    reserve: Option<u32>,
    #[command(flatten)]
    hashing: Hashing,
}

impl From<PoolArgs> for PoolSettings {
    fn from(args: PoolArgs) -> Self {
        let PoolArgs { cpus, queue_size, balance, wake_rate, overflow, reserve, hashing } = args;
        let Hashing { tunnels, vxlan_ports } = hashing;
        Self { cpus, queue_size, balance, tunnels, vxlan_ports, wake_rate, overflow, reserve }
    }
}

#[derive(Args)]
pub struct ForwardArgs {
    /// The egress devices
    #[arg(long, value_name = "A,B")]
    devices: Vec<String>,
    /// flow, or broadcast for every device but the one that a frame came in on
    #[arg(long)]
    balance: Option<String>,
    #[command(flatten)]
    hashing: Hashing,
    /// The source MAC address to write
    #[arg(long, value_name = "MAC")]
    src_mac: Option<String>,
    /// The destination MAC address to write
    #[arg(long, value_name = "MAC")]
    dst_mac: Option<String>,
    /// Add a VLAN tag with this id, after any pop
    #[arg(long, value_name = "ID")]
    push_vlan: Option<u32>,
    /// Whether the outermost VLAN tag is removed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pop_vlan: Option<bool>,
}

impl From<ForwardArgs> for ForwardSettings {
    fn from(args: ForwardArgs) -> Self {
        let ForwardArgs { devices, balance, hashing, src_mac, dst_mac, push_vlan, pop_vlan } = args;
        let Hashing { tunnels, vxlan_ports } = hashing;
        Self { devices, balance, tunnels, vxlan_ports, src_mac, dst_mac, push_vlan, pop_vlan }
    }
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct GuardArgs {
    /// off; report, to say what it would do; or enforce
    #[arg(long)]
    mode: Option<String>,
    /// What may pass on one interface outside established exchanges: 20000/s or 500mbit
    #[arg(long, value_name = "RATE")]
    threshold: Option<String>,
    /// How long a rule stays once its flood has ended: 90s, 5m or bare seconds
    #[arg(long, value_name = "DURATION")]
    hold: Option<String>,
    /// Sources that its rules never match, in place of the present ones: addresses, prefixes or @set
    #[arg(long, value_name = "ADDR")]
    exclude: Vec<String>,
    /// The body that the webhook gets: json, slack, discord or text
    #[arg(long, value_name = "FORMAT")]
    webhook_format: Option<String>,
}

impl From<GuardArgs> for GuardSettings {
    fn from(GuardArgs { mode, threshold, hold, exclude, webhook_format }: GuardArgs) -> Self {
        Self { mode, threshold, hold, exclude, webhook_format }
    }
}
