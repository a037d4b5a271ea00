//! The flags of the commands that look into the datapath.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use xdpd_proto::v1::{PacketFields, Rule};

use super::fields::{FIELD_GROUP, FieldFlags};

#[derive(Args)]
pub struct TopArgs {
    /// The time between readings, like 500ms or 2s
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = interval)]
    pub interval: Duration,
    /// End after this many readings
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
}

fn interval(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .filter(|time| (Duration::from_millis(50)..=Duration::from_secs(3600)).contains(time))
        .ok_or_else(|| "give a time from 50ms to 1h".into())
}

#[derive(Args)]
pub struct TrafficArgs {
    /// Only this interface; with --pcap, apply this interface's policy to the frames
    #[arg(short, long, value_name = "IFACE")]
    pub interface: Option<String>,
    /// Only packets with one of these verdicts
    #[arg(long = "action", value_name = "ACTION", value_delimiter = ',')]
    #[arg(value_parser = crate::words::ACTIONS)]
    pub actions: Vec<String>,
    /// Only packets for addresses in this prefix
    #[arg(long, value_name = "PREFIX")]
    pub dst: Option<String>,
    /// How long to sample
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=300))]
    pub seconds: u32,
    /// A pcap or pcapng file in place of live traffic, plain or gzip; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "seconds")]
    pub pcap: Option<PathBuf>,
}

#[derive(Args)]
pub struct ExplainArgs {
    /// The interface on which the frames arrive; needed if there are several
    #[arg(short, long, value_name = "IFACE")]
    pub interface: Option<String>,
    /// The receive queue on which the frames arrive
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rx_queue: u32,
    /// Try this config in place of the running one, and list the frames whose fate would change
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// With --config, also list the frames whose fate would not change
    #[arg(long, requires = "config")]
    pub all: bool,
    /// A pcap or pcapng file, plain or gzip; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = FIELD_GROUP)]
    #[arg(required_unless_present = FIELD_GROUP)]
    pub pcap: Option<PathBuf>,
    #[command(flatten, next_help_heading = "One packet, instead of --pcap")]
    pub packet: FieldFlags<PacketFields>,
}

#[derive(Args)]
pub struct CaptureArgs {
    /// An attached interface; needed if there are several
    #[arg(short, long, value_name = "IFACE")]
    pub interface: Option<String>,
    /// Only packets with one of these verdicts
    #[arg(long = "action", value_name = "ACTION", value_delimiter = ',')]
    #[arg(value_parser = crate::words::ACTIONS)]
    pub actions: Vec<String>,
    /// Only packets that matched this rule
    #[arg(long, value_name = "NAME")]
    pub rule: Option<String>,
    /// Copy one packet in every N
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub sample: u32,
    /// End after this many packets
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// The most bytes to copy from each packet
    #[arg(short, long, value_name = "BYTES", default_value_t = 16_384)]
    #[arg(value_parser = value_parser!(u32).range(14..=16_384))]
    pub snap_length: u32,
    /// Where to write the pcapng; - is standard output. If left out, packets are shown as text
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Matches, as in `rule add`")]
    pub filter: FieldFlags<Rule>,
}
