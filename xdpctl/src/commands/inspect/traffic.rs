//! `xdpctl traffic`

use std::ops::ControlFlow;
use std::path::Path;

use xdpd_proto::MAX_FILE_SAMPLES;
use xdpd_proto::v1::*;

use crate::cli::TrafficArgs;
use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::{Output, complain, plain_lines, table};
use crate::pcap::{self, Notes};
use crate::words::{abbreviate, counted, packets_and_bits};

/// Only this many bytes of each frame go to the daemon, which keeps a request within its limit.
const FRAME_START: usize = 256;

pub async fn run(daemon: &Address, output: Output, arguments: TrafficArgs) -> Result {
    let TrafficArgs { interface, actions, dst, seconds, pcap } = arguments;
    let (file, read_error) = pcap.as_deref().map(sample).transpose()?.unzip();
    let request = TrafficRequest {
        interface: interface.unwrap_or_default(),
        actions,
        dst: dst.unwrap_or_default(),
        seconds,
        file,
    };
    let report = daemon.connect().await?.traffic(request).await?.into_inner();
    output.show(&report, describe)?;
    let Some(cause) = read_error.flatten() else { return Ok(()) };
    complain("xdpctl", &format!("{cause}; the report covers only those frames"));
    Err(Failure::Answer(1))
}

/// Picks frames from a capture file at random, each with the same chance.
///
/// A capture of a flood often ends in the middle of a frame. The complete frames are still
/// returned, together with the reason why the rest could not be read.
fn sample(path: &Path) -> Result<(FileSample, Option<String>)> {
    let ((name, input), mut notes) = (pcap::open(path)?, Notes::default());
    let (mut file, mut random) = (FileSample::default(), fastrand::Rng::with_seed(0));
    let mut without_headers = 0;
    let ended = pcap::read(input, &mut notes, |frame| {
        // Skip a frame with truncated headers: its padding would read as port 0 or as malformed.
        if frame.lacks_headers() {
            without_headers += 1;
            return ControlFlow::Continue(());
        }
        file.total_frames += 1;
        let start = || FrameStart {
            length: frame.bytes.len() as u32,
            bytes: frame.bytes[..frame.captured.min(FRAME_START)].into(),
        };
        if file.frames.len() < MAX_FILE_SAMPLES {
            file.frames.push(start());
        } else if let Some(old) = file.frames.get_mut(random.u64(..file.total_frames) as usize) {
            *old = start();
        }
        ControlFlow::Continue(())
    });
    notes.lines().for_each(|note| complain("note", &note));
    if without_headers > 0 {
        let left_out = format!(
            "{} left out, because the snap length cuts into the headers: capture with \
             `tcpdump -s 128` or more",
            counted(without_headers, "frame")
        );
        if file.total_frames == 0 {
            return Err(Failure::Failed(format!("{name}: {left_out}")));
        }
        complain("note", &left_out);
    }
    match ended.map_err(|cause| format!("{name}: {cause}")) {
        Err(cause) if file.total_frames == 0 => Err(Failure::Failed(cause)),
        ended => Ok((file, ended.err())),
    }
}

fn describe(report: &TrafficReport) -> String {
    let (total, is_live) = (report.total.unwrap_or_default(), report.seconds > 0.0);
    if report.samples == 0 {
        return if is_live { "No such packet came.\n" } else { "The file has no such frame.\n" }
            .into();
    }
    let amount = |count: u64| abbreviate(count as f64 / if is_live { report.seconds } else { 1.0 });
    let packets = Volume::packets;
    let row = |field: &str, value: &str, volume: Volume| {
        let amounts = packets_and_bits(volume);
        let share = percent(packets(volume), packets(total));
        [field.into(), value.into(), share].into_iter().chain(amounts.map(amount)).collect()
    };
    let rows = report.breakdowns.iter().flat_map(|Breakdown { field, rows }| {
        rows.iter().map(|own| row(field, &own.value, own.volume.unwrap_or_default()))
    });
    let unit = if is_live { "/S" } else { "" };
    let amounts =
        ["PASS PKT", "PASS BIT", "DROP PKT", "DROP BIT"].map(|title| format!("{title}{unit}"));
    let header = ["FIELD", "VALUE", "SHARE"].into_iter().chain(amounts.iter().map(String::as_str));
    let table = table(&header.collect::<Vec<_>>(), [row("all", "", total)].into_iter().chain(rows));
    let samples = counted(report.samples, if is_live { "sample" } else { "frame" });
    let basis = match is_live {
        true => format!("Over {:.0} s, from {samples}.", report.seconds),
        false => format!("From {samples} of the file."),
    };
    let suggestion = |rule: &Suggestion| {
        let packets = percent(rule.packets, total.passed_packets);
        let bits = percent(rule.bytes, total.passed_bytes);
        let comment =
            format!("# {packets} of the passed packets, {bits} of their bits: {}", rule.reason);
        plain_lines([&comment, &rule.command])
    };
    let rules: String = report.suggestions.iter().map(suggestion).collect();
    let advice = match report.suggestions.is_empty() {
        true if !report.notes.is_empty() => String::new(),
        true => "Nothing stands out among the passed packets.\n".into(),
        false => format!("These rules would stop what stands out:\n\n{rules}"),
    };
    let notes = plain_lines(report.notes.iter().map(|note| format!("{note}.")));
    let gap = if notes.is_empty() || advice.is_empty() { "" } else { "\n" };
    format!("{basis}\n\n{table}\n{notes}{gap}{advice}")
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}
