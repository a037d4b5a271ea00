//! One attack in words: briefly for the log, and in full for `xdpctl guard show`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use itertools::Itertools;
use xdpd_abi::sampling::SAMPLED_BYTES;
use xdpd_proto::v1::*;

use crate::client::Address;
use crate::failure::{Failure, Result};
use crate::output::{Output, plain_lines, row, table};
use crate::pcap::{self, Encoder};
use crate::words::{abbreviate, counted};

const CHART_HEIGHT: u64 = 8;
const CHART_WIDTH: usize = 60;

pub async fn show(daemon: &Address, output: Output, id: u64, pcap: Option<PathBuf>) -> Result {
    let request = GetAttackRequest { id, packets: pcap.is_some() };
    let mut report = daemon.connect().await?.get_attack(request).await?.into_inner();
    if let Some(path) = pcap {
        write_packets(&report, &path)?;
        if path == Path::new("-") {
            return Ok(());
        }
        report.packets.clear();
    }
    Ok(output.show(&report, describe_report)?)
}

fn write_packets(report: &AttackReport, path: &Path) -> Result {
    let attack = report.attack.clone().unwrap_or_default();
    if report.packets.is_empty() {
        let cause =
            "they are kept for 30 days, and only if a rule has matched some; leave out --pcap";
        return Err(Failure::Usage(format!("attack {} has no packets: {cause}", attack.id)));
    }
    if path == "-" {
        pcap::refuse_terminal(&io::stdout())?;
    }
    let mut encoder = Encoder::new(&attack.interface, SAMPLED_BYTES as u32)?;
    for AttackPacket { time_ms, length, frame } in &report.packets {
        let time = Duration::from_millis((*time_ms).max(0) as u64);
        encoder.add_frame(time, frame, *length, format!("attack={}", attack.id))?;
    }
    Ok(pcap::create(path)?.write_all(&encoder.take())?)
}

fn amount(count: u64) -> String {
    abbreviate(count as f64)
}

fn packets(volume: Option<Volume>) -> u64 {
    volume.map_or(0, Volume::packets)
}

fn summary(attack: &Attack) -> String {
    let Attack { id, interface, started_at, destination, network, .. } = attack;
    let end =
        attack.ended_at.as_ref().map_or("and not over yet".into(), |time| format!("to {time}"));
    let network = if network.is_empty() { String::new() } else { format!(" in network {network}") };
    let victim =
        format!("Aimed at {destination}{network}. Evidence: {}.", attack.evidence.join(", "));
    let dropper = if attack.rules.is_empty() { "The policy" } else { "The guard" };
    let verb =
        if attack.enforced || attack.rules.is_empty() { "dropped" } else { "would have dropped" };
    let size = format!(
        "Up to {} pkt/s and {} bit/s. {dropper} {verb} {} of {} packets.",
        amount(attack.peak_packets_per_second),
        amount(attack.peak_bits_per_second),
        amount(attack.volume.unwrap_or_default().dropped_packets),
        amount(packets(attack.volume))
    );
    let lines = [
        Some(format!("Attack {id} on {interface}, from {started_at} {end}")),
        Some(victim).filter(|_| !destination.is_empty()),
        Some(size),
        (!attack.note.is_empty()).then(|| format!("Note: {}.", attack.note)),
    ];
    plain_lines(lines.into_iter().flatten())
}

fn rules(attack: &Attack) -> Option<String> {
    let rows = attack.rules.iter().map(
        |AttackRule { name, measure, rule, packets, bytes, active, .. }| {
            row![name, if *active { "held" } else { "lifted" }, measure, packets, bytes, rule]
        },
    );
    (!attack.rules.is_empty())
        .then(|| table(&["NAME", "STATE", "MEASURE", "PACKETS", "BYTES", "RULE"], rows))
}

pub fn describe(attack: &Attack) -> String {
    summary(attack) + &rules(attack).unwrap_or_default()
}

fn describe_report(report: &AttackReport) -> String {
    let attack = &report.attack.clone().unwrap_or_default();
    let (sources, others): (Vec<_>, Vec<_>) =
        report.breakdowns.iter().partition(|breakdown| breakdown.field == "src");
    let share = |volume| {
        format!("{:.0}%", 100.0 * packets(volume) as f64 / packets(report.flood).max(1) as f64)
    };
    let sources = sources.iter().flat_map(|breakdown| &breakdown.rows).map(|source| {
        let name = if source.value.ends_with("/0") {
            "scattered, or forged at random"
        } else {
            &source.value
        };
        row![name, share(source.volume)]
    });
    let values = others.iter().filter(|breakdown| breakdown.field != "state").map(
        |Breakdown { field, rows }| {
            row![
                field,
                rows.iter().map(|own| format!("{} ({})", own.value, share(own.volume))).join(", ")
            ]
        },
    );
    let has_flood = packets(report.flood) > 0;
    let kept = match report.kept_packets {
        0 if report.chart.is_empty() => {
            "The chart, the sources and the packets are kept for only 30 days.".into()
        }
        0 => "No packets of it were kept.".into(),
        count => format!(
            "The counts are estimated from samples. {} kept.",
            counted(count.into(), "packet") + if count == 1 { " is" } else { " are" }
        ),
    };
    let done = if attack.enforced { "What was done" } else { "What the guard would have done" };
    let sections = [
        ("Packets a second (# dropped, o passed)", chart(report)),
        ("Vectors", vectors(attack)),
        ("Sources", has_flood.then(|| table(&["SOURCE", "SHARE"], sources))),
        ("The flood's packets", has_flood.then(|| table(&["FIELD", "COMMONEST VALUES"], values))),
        (done, rules(attack)),
    ];
    let sections =
        sections.into_iter().filter_map(|(title, body)| Some(format!("{title}:\n{}", body?)));
    [summary(attack)].into_iter().chain(sections).chain([kept + "\n"]).join("\n")
}

fn vectors(attack: &Attack) -> Option<String> {
    let named = attack.rules.iter().filter(|rule| !rule.vector.is_empty());
    let keys = named.clone().map(|rule| (&rule.vector, &rule.evidence, &rule.reason)).unique();
    let rows = keys.map(|(vector, evidence, reason)| {
        let own = named.clone().filter(|rule| (&rule.vector, &rule.evidence) == (vector, evidence));
        row![vector, amount(own.map(|rule| rule.packets).sum()), format!("{evidence}: {reason}")]
    });
    named.clone().next().map(|_| table(&["VECTOR", "STOPPED", "EVIDENCE"], rows))
}

/// Draws the rate in plain ASCII, so that it survives any mail or ticket system.
fn chart(report: &AttackReport) -> Option<String> {
    let steps_per_bar = report.chart.len().div_ceil(CHART_WIDTH).max(1);
    let step = u64::from(report.chart_step_seconds.max(1));
    let bars = report.chart.chunks(steps_per_bar).map(|steps| {
        let per_second = |count: fn(&Volume) -> u64| {
            steps.iter().map(count).sum::<u64>() / (step * steps.len() as u64)
        };
        (per_second(|volume| volume.passed_packets), per_second(|volume| volume.packets()))
    });
    let bars = bars.collect_vec();
    let peak = bars.iter().map(|&(_, all)| all).max().filter(|&peak| peak > 0)?;
    let bar_width = (CHART_WIDTH / bars.len()).min(4);
    let height = |rate: u64| (rate * CHART_HEIGHT + peak / 2) / peak;
    let lines = (1..=CHART_HEIGHT).rev().map(|level| {
        let mark =
            |&(passed, all): &(u64, u64)| match level {
                _ if level <= height(passed) => "o",
                _ if level <= height(all).max(u64::from(all > 0)) => {
                    if all > 2 * passed || level > 1 { "#" } else { "o" }
                }
                _ => " ",
            };
        let label = if level % (CHART_HEIGHT / 2) == 0 {
            amount(peak * level / CHART_HEIGHT)
        } else {
            String::new()
        };
        format!("{label:>6} |{}", bars.iter().map(|bar| mark(bar).repeat(bar_width)).join(""))
            .trim_end()
            .to_owned()
    });
    let length = humantime::format_duration(Duration::from_secs(step * report.chart.len() as u64));
    let axis = format!("{:>6} +{} {length}", 0, "-".repeat(bars.len() * bar_width));
    Some(plain_lines(lines.chain([axis])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_shows_what_passed_below_what_was_dropped() {
        let step = |passed_packets, dropped_packets| Volume {
            passed_packets,
            dropped_packets,
            ..Volume::default()
        };
        let report = AttackReport {
            chart: vec![step(800, 0), step(200, 1400), step(0, 0), step(0, 400)],
            chart_step_seconds: 2,
            ..AttackReport::default()
        };
        let expected = "   800 |    ####
       |    ####
       |    ####
       |    ####
   400 |oooo####
       |oooo####
       |oooo####    ####
       |oooooooo    ####
     0 +---------------- 8s
";
        assert_eq!(chart(&report).unwrap(), expected);
    }
}
