//! The forms in which a capture is written.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use xdpd_proto::v1::CapturedPacket;

use crate::output::plain;
use crate::pcap::{Encoder, summarize};

pub enum Format {
    Pcapng(Encoder),
    /// A line for each packet.
    Lines {
        is_json: bool,
        pending: Vec<u8>,
    },
}

impl Format {
    pub fn add(&mut self, packet: &CapturedPacket) -> io::Result<()> {
        let (is_json, out) = match self {
            Self::Pcapng(encoder) => return encoder.add(packet),
            Self::Lines { is_json, pending } => (*is_json, pending),
        };
        let CapturedPacket { time_ns, frame, length, action, detail, rule, cpu } = packet;
        let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(*time_ns));
        let summary = summarize(frame);
        if is_json {
            let line = serde_json::json!({
                "time": time.to_string(), "action": action, "detail": detail, "rule": rule,
                "cpu": cpu, "length": length, "packet": summary,
            });
            return writeln!(out, "{line}");
        }
        let [detail, rule] = [detail, rule].map(|it| if it.is_empty() { "-" } else { it });
        let line =
            format!("{time}  {action:<8}  {detail:<9}  {rule:<14}  {summary}, {length} bytes");
        writeln!(out, "{}", plain(&line))
    }

    pub fn finish(&mut self, skipped: u64) -> io::Result<()> {
        if let Self::Pcapng(encoder) = self { encoder.finish(skipped) } else { Ok(()) }
    }

    /// What is ready to be written.
    pub fn take(&mut self) -> Vec<u8> {
        match self {
            Self::Pcapng(encoder) => encoder.take(),
            Self::Lines { pending, .. } => std::mem::take(pending),
        }
    }
}
