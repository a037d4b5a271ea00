//! The command line.

mod entries;
mod fields;
mod insight;
mod moment;
mod rule;
mod tables;
mod values;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use xdpd_proto::v1::{
    ForwardSettings, GuardSettings, InterfaceSettings, NetworkSettings, PoolSettings,
};

pub use entries::{LoadArgs, NewEntries, OldEntries, Scope};
pub use insight::{CaptureArgs, ExplainArgs, TopArgs, TrafficArgs};
pub use rule::{AddRuleArgs, ReplaceRuleArgs};
pub use tables::Table;
use tables::{TableFlags, at_least_one};

use crate::client::Address;
use crate::output::Output;

/// The text that ends a command's help.
macro_rules! example {
    ($($line:literal),+) => {
        concat!("Example:", $("\n  ", $line),+)
    };
}

/// Controls xdpd, the XDP daemon.
///
/// Exit status: 0 done, 1 refused or failed, 2 usage, 3 daemon unreachable.
#[derive(Parser)]
#[command(name = "xdpctl", version)]
#[command(after_help = example!("xdpctl attach eth0", "xdpctl block 203.0.113.0/24 --ttl 1h", "xdpctl stats"))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// The form of the output
    #[arg(short, long, global = true, value_enum, default_value = "text", display_order = 100)]
    pub output: Output,

    /// Undo the change after this long, unless `xdpctl confirm` is run
    #[arg(long, global = true, value_name = "DURATION", value_parser = values::seconds, display_order = 100)]
    pub confirm: Option<u32>,

    #[command(flatten)]
    pub address: Address,
}

#[derive(Subcommand)]
pub enum Command {
    /// Put the policy in force on interfaces, or change their settings
    #[command(after_help = example!("xdpctl attach eth0 --default drop --confirm 60s"))]
    Attach {
        #[arg(required = true, value_name = "IFACE")]
        interfaces: Vec<String>,
        #[command(flatten)]
        settings: TableFlags<InterfaceSettings>,
    },
    /// Stop filtering on interfaces until they are attached again
    #[command(after_help = example!("xdpctl detach eth0"))]
    Detach {
        #[arg(required_unless_present = "all", value_name = "IFACE")]
        interfaces: Vec<String>,
        /// Every interface
        #[arg(long, conflicts_with = "interfaces")]
        all: bool,
    },
    /// Show how the daemon is doing; exits 0 only while it is ready
    #[command(after_help = example!("xdpctl status -o json"))]
    Status,
    /// Drop everything from these sources
    #[command(after_help = example!("xdpctl block 203.0.113.0/24 2001:db8::7 --ttl 1h", "xdpctl block 203.0.113.9 --by waf --reason 'SQL injection' --fleet"))]
    Block(NewEntries),
    /// Lift bans
    #[command(after_help = example!("xdpctl unblock 203.0.113.0/24"))]
    Unblock(OldEntries),
    /// Show which sets contain or once contained an address, with each entry, holder and reason
    #[command(after_help = example!("xdpctl why 203.0.113.9", "xdpctl why 203.0.113.9 --at 03:00"))]
    Why {
        address: String,
        /// A past time: 03:00 or '2030-01-31 03:00' in local time, 2030-01-31T02:00:00Z, or '2h ago'
        #[arg(long, value_name = "TIME", value_parser = moment::past, allow_hyphen_values = true)]
        at: Option<jiff::Timestamp>,
    },
    /// Sets of addresses, which rules name as @SET
    #[command(subcommand, after_help = example!("xdpctl set load bad drop.txt"))]
    Set(SetCommand),
    /// Rules; the first that matches a packet decides its action
    #[command(subcommand, after_help = example!("xdpctl rule add no-ntp --proto udp --sport 123 --action drop"))]
    Rule(RuleCommand),
    /// Groups of CPUs, for the action cpu:POOL
    #[command(subcommand, after_help = example!("xdpctl pool set workers --cpus 2-5"))]
    Pool(PoolCommand),
    /// Groups of egress devices, for the action forward:NAME
    #[command(subcommand, after_help = example!("xdpctl forward set uplink --devices eth1,eth2"))]
    Forward(ForwardCommand),
    /// The hosts that share entries and rules through etcd
    #[command(subcommand, after_help = example!("xdpctl fleet status"))]
    Fleet(FleetCommand),
    /// Read the config file and its lists again
    #[command(after_help = example!("xdpctl reload --dry-run"))]
    Reload {
        /// Check and show the differences, but change nothing
        #[arg(long)]
        dry_run: bool,
        /// Read only this set's lists, and fetch its URLs now
        #[arg(long, value_name = "NAME")]
        set: Option<String>,
    },
    /// Empty the runtime layer, but keep the entries whose holder is not operator
    #[command(after_help = example!("xdpctl reset --confirm 60s"))]
    Reset {
        /// Also remove the entries of other holders, such as fail2ban jails and rate limits
        #[arg(long)]
        all: bool,
    },
    /// Save all stored state in one file, which `xdpd --restore` reads
    #[command(after_help = example!("xdpctl backup /var/backups/xdpd.db"))]
    Backup {
        /// The file to write; it gets mode 0600, since it includes the config's tokens
        file: PathBuf,
    },
    /// Print the config file and the runtime layer, merged into one config
    #[command(after_help = example!("xdpctl export > xdpd.toml"))]
    Export {
        /// Write the runtime entries as lists into this folder, for sets too large for a config
        #[arg(long, value_name = "DIR")]
        lists: Option<PathBuf>,
    },
    /// Keep the change that was made with --confirm
    #[command(after_help = example!("xdpctl reload --confirm 60s && xdpctl confirm"))]
    Confirm,
    /// Undo the change that was made with --confirm
    #[command(after_help = example!("xdpctl rollback"))]
    Rollback,
    /// Show the counters and the ledger
    #[command(after_help = example!("xdpctl stats -o json | jq .ledger"))]
    Stats,
    /// Show what the traffic consists of, and rules that would stop what stands out
    #[command(after_help = example!("xdpctl traffic", "xdpctl traffic --pcap flood.pcap"))]
    Traffic(TrafficArgs),
    /// The guard, which finds floods and stops them by itself
    #[command(subcommand, after_help = example!("xdpctl guard set --mode enforce"))]
    Guard(GuardCommand),
    /// Watch attacks, live rates, the busiest rules, dropped sources and loss after redirect
    ///
    /// Keys: 1 to 9 give one table the whole screen, 0 shows all, p pauses and q quits. If the
    /// output is a pipe, top prints plain lines instead.
    #[command(after_help = example!("xdpctl top", "xdpctl top --interval 5s --count 12 > minute.log"))]
    Top(TopArgs),
    /// Tell what would happen to a packet, or to each frame of a capture, and why
    #[command(after_help = example!(
        "xdpctl explain --interface eth0 --src 203.0.113.9 --proto tcp --dport 443",
        "xdpctl explain --interface eth0 --config next.toml --pcap today.pcap"
    ))]
    Explain(Box<ExplainArgs>),
    /// Capture packets, dropped ones too, each with its verdict and rule, as text or pcapng
    #[command(after_help = example!(
        "xdpctl capture --proto udp --sport 53 --action drop",
        "xdpctl capture --interface eth0 --action drop -w - | tcpdump -nr -",
        "xdpctl capture --interface eth0 --rule web --sample 100 --count 1000 -w web.pcapng"
    ))]
    Capture(Box<CaptureArgs>),
    /// Look for causes of packet loss or slowness, and print their fixes; exits 1 on a problem
    #[command(after_help = example!("xdpctl doctor eth0"))]
    Doctor {
        /// Only this interface, which need not be attached
        #[arg(value_name = "IFACE")]
        interface: Option<String>,
    },
    /// Measure what the datapath costs, in nanoseconds per packet and share of a core
    #[command(after_help = example!("xdpctl profile --seconds 10"))]
    Profile {
        /// How long to measure
        #[arg(long, value_name = "N", default_value_t = 5)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=300))]
        seconds: u32,
    },
    /// Write the man pages and shell completions into a folder, for packaging
    #[command(hide = true)]
    GenerateDocs { dir: PathBuf },
}

#[derive(Subcommand)]
pub enum SetCommand {
    /// Add entries, creating the set if need be
    #[command(after_help = example!("xdpctl set add bad 192.0.2.0/24 --ttl 10m"))]
    Add {
        set: String,
        #[command(flatten)]
        new: NewEntries,
    },
    /// Remove entries
    #[command(after_help = example!("xdpctl set del bad 192.0.2.0/24"))]
    Del {
        set: String,
        #[command(flatten)]
        old: OldEntries,
    },
    /// Load lists into a set, replacing the holder's previous load; entries added singly stay
    ///
    /// Download a list first, and load it only if that succeeded: through a pipe, a download that
    /// was cut off looks like a shorter list.
    #[command(after_help = example!("curl -fsS -o drop.txt https://example.org/drop.txt && xdpctl set load bad drop.txt"))]
    Load(Box<LoadArgs>),
    /// Exit 0 if an address is in the set, and 4 if it is not
    #[command(after_help = example!("xdpctl set test block 203.0.113.9"))]
    Test { set: String, address: String },
    /// List the sets, or one set's entries
    #[command(after_help = example!("xdpctl set list block"))]
    List { set: Option<String> },
    /// Remove the set's runtime entries, and the set
    #[command(after_help = example!("xdpctl set destroy bad"))]
    Destroy { set: String },
}

#[derive(Subcommand)]
pub enum RuleCommand {
    /// Add a runtime rule, which comes before the config file's rules
    #[command(after_help = example!(
        "xdpctl rule add web --proto tcp --dport 80,443 --action cpu:workers",
        "xdpctl rule add web-syn --dport 80,443 --tcp-flags 'syn,!ack' --limit 200/s,per=src --limit 50000/s --action pass"
    ))]
    Add(Box<AddRuleArgs>),
    /// Change a runtime rule in one step; it keeps its place and its counts
    #[command(after_help = example!("xdpctl rule replace web --proto tcp --dport 443 --syncookies --action pass"))]
    Replace(Box<ReplaceRuleArgs>),
    /// Delete a runtime rule
    #[command(after_help = example!("xdpctl rule del web"))]
    Del {
        name: String,
        #[command(flatten)]
        scope: Scope,
    },
    /// List the rules in order, with what each has matched
    #[command(after_help = example!("xdpctl rule list"))]
    List,
}

#[derive(Subcommand)]
pub enum GuardCommand {
    /// Change some of the guard's settings
    #[command(after_help = example!("xdpctl guard set --mode report --threshold 50000/s"))]
    #[command(group = at_least_one::<GuardSettings>())]
    Set(TableFlags<GuardSettings>),
    /// Show the guard's settings, and what it is doing now
    #[command(after_help = example!("xdpctl guard status"))]
    Status,
    /// List the attacks that the guard has seen, with its rules and what they dropped
    #[command(after_help = example!("xdpctl guard log --since '1d ago' --dst 192.0.2.0/24"))]
    Log {
        /// Only the attacks that lasted until this time: 03:00, '2030-01-31 03:00' or '2h ago'
        #[arg(long, value_name = "TIME", value_parser = moment::past, allow_hyphen_values = true)]
        since: Option<jiff::Timestamp>,
        /// Only the attacks on addresses in this prefix
        #[arg(long, value_name = "PREFIX")]
        dst: Option<String>,
    },
    /// Report on one attack: its rate over time, its vectors and sources, and what was done
    #[command(after_help = example!("xdpctl guard show 7 --pcap attack-7.pcapng"))]
    Show {
        /// The attack's number in the log
        id: u64,
        /// Also write sampled packets of the attack to this file, as pcapng. With -, write only
        /// those, to standard output
        #[arg(long, value_name = "FILE")]
        pcap: Option<PathBuf>,
    },
    /// Groups of destinations with a mode, a threshold or a capacity of their own
    #[command(subcommand, after_help = example!("xdpctl guard network del games"))]
    Network(NetworkCommand),
    /// List the services that the guard has seen: their rates, whether they answer, and their clients
    #[command(after_help = example!("xdpctl guard services --dst 192.0.2.0/24"))]
    Services {
        /// Only the services at addresses in this prefix
        #[arg(long, value_name = "PREFIX")]
        dst: Option<String>,
    },
    /// Make known sources strangers again, and erase them from the disk
    #[command(after_help = example!("xdpctl guard forget 192.0.2.7"))]
    Forget {
        /// An address. In IPv6 it stands for its /64
        #[arg(value_name = "ADDR", required_unless_present = "all", conflicts_with = "all")]
        address: Option<String>,
        /// Forget every source
        #[arg(long)]
        all: bool,
    },
}

#[derive(Subcommand)]
pub enum NetworkCommand {
    /// Create a network, or change some of its settings
    #[command(after_help = example!("xdpctl guard network set games --prefixes 203.0.113.0/25 --threshold 5000/s"))]
    #[command(group = at_least_one::<NetworkSettings>())]
    Set {
        name: String,
        #[command(flatten)]
        settings: TableFlags<NetworkSettings>,
    },
    /// Delete a runtime network, or the runtime changes to a network of the config file
    #[command(after_help = example!("xdpctl guard network del games"))]
    Del { name: String },
}

#[derive(Subcommand)]
pub enum FleetCommand {
    /// List the hosts, and the revision that each enforces
    #[command(after_help = example!("xdpctl fleet status"))]
    Status,
    /// After the cluster has lost its records, write this host's copy of them back
    #[command(after_help = example!("xdpctl fleet restore"))]
    Restore,
    /// After the cluster has lost its records, make every host remove its copy of them
    #[command(after_help = example!("xdpctl fleet forget"))]
    Forget,
}

#[derive(Subcommand)]
pub enum PoolCommand {
    /// Create a pool, or change some of its settings
    #[command(after_help = example!("xdpctl pool set workers --cpus 2-5 --queue-size 4096"))]
    Set {
        name: String,
        #[command(flatten)]
        settings: TableFlags<PoolSettings>,
    },
    /// Delete a runtime pool, or the runtime changes to a pool of the config file
    #[command(after_help = example!("xdpctl pool del workers"))]
    Del { name: String },
    /// List the pools
    #[command(after_help = example!("xdpctl pool list"))]
    List,
}

#[derive(Subcommand)]
pub enum ForwardCommand {
    /// Create a forward, or change some of its settings
    #[command(after_help = example!("xdpctl forward set uplink --devices eth1,eth2"))]
    Set {
        name: String,
        #[command(flatten)]
        settings: TableFlags<ForwardSettings>,
    },
    /// Delete a runtime forward, or the runtime changes to a forward of the config file
    #[command(after_help = example!("xdpctl forward del uplink"))]
    Del { name: String },
    /// List the forwards
    #[command(after_help = example!("xdpctl forward list"))]
    List,
}
