//! The forms in which a capture is written.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use xdpd_proto::v1::CapturedPacket;

use crate::output::plain;
use crate::pcap::{Encoder, summarize};

pub enum Format {
    Pcapng(Encoder),
    /// A line of text for each packet. Holds the lines that have not been taken yet.
    Lines(Vec<u8>),
}

impl Format {
    pub fn add(&mut self, packet: &CapturedPacket) -> io::Result<()> {
        match self {
            Self::Pcapng(encoder) => encoder.add(packet),
            Self::Lines(pending) => writeln!(pending, "{}", plain(&line(packet))),
        }
    }

    pub fn finish(&mut self, skipped: u64) -> io::Result<()> {
        if let Self::Pcapng(encoder) = self { encoder.finish(skipped) } else { Ok(()) }
    }

    /// Takes the bytes that are ready to be written.
    pub fn take(&mut self) -> Vec<u8> {
        match self {
            Self::Pcapng(encoder) => encoder.take(),
            Self::Lines(pending) => std::mem::take(pending),
        }
    }
}

fn line(packet: &CapturedPacket) -> String {
    let CapturedPacket { time_ns, frame, length, action, detail, rule, .. } = packet;
    let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(*time_ns));
    let [detail, rule] = [detail, rule].map(|text| if text.is_empty() { "-" } else { text });
    format!("{time}  {action:<8}  {detail:<9}  {rule:<14}  {}, {length} bytes", summarize(frame))
}
