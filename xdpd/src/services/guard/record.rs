//! The details of one attack: its rate over time, what its flood consisted of, and some packets.

use std::cmp::Reverse;

use itertools::Itertools;
use prost::Message;
use xdpd_abi::sampling::{SAMPLED_BYTES, Sampled};
use xdpd_guard::{Sample, Volume, breakdowns, frame_length};
use xdpd_policy::Time;
use xdpd_proto::v1::{self, AttackPacket, AttackReport};

use super::attack::Attack;
use crate::report::volume;

/// A record's file starts with this line, which has the format's version. An `AttackReport` follows.
const FIRST_LINE: &[u8] = b"xdpd attack record 1\n";
/// When the chart gets longer than this, each two of its steps become one.
const MAX_CHART_STEPS: usize = 120;
const MAX_PACKETS: usize = 128;
/// The samples that are broken down together. With fewer, every value would stand out.
const BATCH: usize = 256;
/// The values that are counted of each field.
const MAX_ROWS: usize = 16;
const SHOWN_ROWS: usize = 8;

#[derive(Clone)]
pub struct Record {
    /// Of its `attack`, only `started_at` is set. That tells it from one with the same id in
    /// another database.
    report: AttackReport,
    /// The attack's traffic that is in the chart.
    charted: Volume,
    /// The samples that are not in the breakdowns yet.
    batch: Vec<Sample>,
}

fn packets(volume: Option<v1::Volume>) -> u64 {
    volume.map_or(0, v1::Volume::packets)
}

fn add(sum: &mut v1::Volume, more: v1::Volume) {
    sum.passed_packets += more.passed_packets;
    sum.passed_bytes += more.passed_bytes;
    sum.dropped_packets += more.dropped_packets;
    sum.dropped_bytes += more.dropped_bytes;
}

impl Record {
    pub fn new(attack: &Attack) -> Self {
        let started =
            v1::Attack { started_at: attack.started_at.to_string(), ..v1::Attack::default() };
        let report = AttackReport {
            attack: Some(started),
            chart_step_seconds: 1,
            ..AttackReport::default()
        };
        Self { report, charted: attack.volume, batch: Vec::new() }
    }

    /// Returns `None` if the file is damaged, or is about another attack.
    pub fn decode(file: &[u8], attack: &Attack) -> Option<Self> {
        let (report, empty) =
            (AttackReport::decode(file.strip_prefix(FIRST_LINE)?).ok()?, Self::new(attack));
        (report.attack == empty.report.attack && report.chart_step_seconds > 0)
            .then_some(Self { report, ..empty })
    }

    pub fn encode(mut self) -> Vec<u8> {
        self.break_down();
        [FIRST_LINE, &self.report.encode_to_vec()].concat()
    }

    /// Adds the attack's traffic since the last call, and samples of its flood. Returns false if
    /// there was none.
    pub fn note(&mut self, attack: &Attack, flood: &[(Sample, &Sampled)]) -> bool {
        let (more, now) = (attack.volume + self.charted * -1.0, Time::now());
        self.charted = attack.volume;
        if more.packets() > 0.0 {
            self.chart(attack.started_at.until(now).as_secs(), volume(more));
        }
        for (sample, record) in flood {
            add(self.report.flood.get_or_insert_default(), volume(Volume::of(&[sample])));
            self.keep_by_chance(sample, record, now);
            self.batch.push(*sample);
        }
        if self.batch.len() >= BATCH {
            self.break_down();
        }
        more.packets() > 0.0 || !flood.is_empty()
    }

    fn chart(&mut self, second: u64, more: v1::Volume) {
        let AttackReport { chart, chart_step_seconds: step, .. } = &mut self.report;
        while second / u64::from(*step) >= MAX_CHART_STEPS as u64 {
            let merge = |pair: &[v1::Volume]| {
                pair.iter().fold(v1::Volume::default(), |mut sum, &part| {
                    add(&mut sum, part);
                    sum
                })
            };
            (*chart, *step) = (chart.chunks(2).map(merge).collect(), step.saturating_mul(2));
        }
        let position = (second / u64::from(*step)) as usize;
        chart.resize(chart.len().max(position + 1), v1::Volume::default());
        add(&mut chart[position], more);
    }

    /// Gives every packet of the flood so far the same chance to be among those that are kept.
    fn keep_by_chance(&mut self, sample: &Sample, record: &Sampled, now: Time) {
        let kept = &mut self.report.packets;
        if kept.len() >= MAX_PACKETS {
            if fastrand::f64() * packets(self.report.flood) as f64
                > MAX_PACKETS as f64 * sample.weight
            {
                return;
            }
            kept.remove(fastrand::usize(..kept.len()));
        }
        let length = frame_length(record);
        let frame = record.frame[..length.min(SAMPLED_BYTES)].to_vec();
        kept.push(AttackPacket { time_ms: now.millis(), length: length as u32, frame });
    }

    fn break_down(&mut self) {
        let (batch, all) = (std::mem::take(&mut self.batch), &mut self.report.breakdowns);
        for breakdown in breakdowns(&batch.iter().collect_vec()) {
            let field = breakdown.field.key();
            let position = all.iter().position(|own| own.field == field).unwrap_or_else(|| {
                all.push(v1::Breakdown { field: field.into(), rows: Vec::new() });
                all.len() - 1
            });
            let rows = &mut all[position].rows;
            for row in breakdown.rows {
                match rows.iter_mut().find(|own| own.value == row.value) {
                    Some(own) => add(own.volume.get_or_insert_default(), volume(row.volume)),
                    None => rows.push(v1::BreakdownRow {
                        value: row.value,
                        volume: Some(volume(row.volume)),
                    }),
                }
            }
            rows.sort_by_key(|row| Reverse(packets(row.volume)));
            rows.truncate(MAX_ROWS);
        }
    }

    /// Leaves out the values that have under a hundredth of the flood.
    pub fn into_report(mut self, attack: &Attack, with_packets: bool) -> AttackReport {
        self.break_down();
        let mut report = self.report;
        for breakdown in &mut report.breakdowns {
            breakdown.rows.retain(|row| 100 * packets(row.volume) >= packets(report.flood));
            breakdown.rows.truncate(SHOWN_ROWS);
        }
        report.breakdowns.retain(|breakdown| !breakdown.rows.is_empty());
        (report.attack, report.kept_packets) = (Some(attack.into()), report.packets.len() as u32);
        report.packets.retain(|_| with_packets);
        report
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use bytemuck::Zeroable;
    use xdpd_policy::{Guard, Networks, Sets};

    use super::*;

    fn attack() -> Attack {
        let networks = Networks::of(&Guard::default(), &Sets::new());
        Attack::begin(
            "eth0".parse().unwrap(),
            IpAddr::from([192, 0, 2, 1]).into(),
            networks.outside(),
        )
    }

    #[test]
    fn a_week_of_flood_makes_a_small_record_that_loses_no_count() {
        let (attack, mut sampled) = (attack(), Sampled::zeroed());
        sampled.packet.frame_length = 1500;
        let mut record = Record::new(&attack);
        for second in (0..7 * 86_400).step_by(60) {
            record.chart(second, v1::Volume { dropped_packets: 3, ..v1::Volume::default() });
            record.note(&attack, &[(Sample::new(&sampled, 100.0), &sampled)]);
        }
        let file = record.encode();
        assert!(file.len() < 32_000, "{} bytes", file.len());
        let report = Record::decode(&file, &attack).unwrap().into_report(&attack, true);
        assert_eq!(report.chart.iter().map(|step| step.dropped_packets).sum::<u64>(), 3 * 7 * 1440);
        assert_eq!(report.packets.len(), MAX_PACKETS);
    }

    #[test]
    fn equal_parts_of_a_flood_get_equal_shares() {
        let (attack, mut sampled) = (attack(), Sampled::zeroed());
        sampled.packet.frame_length = 1500;
        let mut record = Record::new(&attack);
        for ether_type in (0x9001..=0x9008).cycle().take(8 * BATCH) {
            sampled.packet.ether_type = ether_type;
            record.note(&attack, &[(Sample::new(&sampled, 1.0), &sampled)]);
        }
        let report = record.into_report(&attack, false);
        let types = report.breakdowns.iter().find(|own| own.field == "ether_type").unwrap();
        let counts = types.rows.iter().map(|row| packets(row.volume)).collect_vec();
        assert_eq!(counts, [BATCH as u64; 8]);
    }

    #[test]
    fn another_attacks_file_is_not_taken_for_this_one() {
        let (one, mut other) = (attack(), attack());
        other.started_at = one.started_at.after_seconds(5);
        assert!(Record::decode(&Record::new(&one).encode(), &other).is_none());
        assert!(Record::decode(b"xdpd attack record 2\n", &one).is_none());
    }
}
