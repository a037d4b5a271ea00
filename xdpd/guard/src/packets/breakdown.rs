//! Breaks traffic down by the values of each match field.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;
use xdpd_abi::context::Packet;
use xdpd_abi::fields::Field;
use xdpd_lists::{Family, Prefix};
use xdpd_policy::{EtherType, TcpFlags};

use super::sample::Sample;
use super::volume::Volume;

/// A value gets a row if it has at least this share of all packets, or of all bytes.
const NOTABLE: f64 = 0.01;
/// A length or prefix with a smaller share than this is merged into a range or a shorter prefix.
const HEAVY: f64 = 0.05;
const LENGTH_RANGES: [u32; 7] = [0, 64, 128, 256, 512, 1024, 1501];

pub struct Row {
    /// The value in the syntax of a rule.
    pub value: String,
    pub volume: Volume,
}

pub struct Breakdown {
    pub field: Field,
    /// The largest first.
    pub rows: Vec<Row>,
}

fn volumes<T: Hash + Eq>(
    samples: &[&Sample],
    value: impl Fn(&Sample) -> Option<T>,
) -> HashMap<T, Volume> {
    let mut volumes = HashMap::<T, Volume>::new();
    for sample in samples {
        if let Some(volume) = value(sample).map(|key| volumes.entry(key).or_default()) {
            *volume = volume.and(sample, sample.outcome.is_stopped());
        }
    }
    volumes
}

fn rows<T>(volumes: HashMap<T, Volume>, total: Volume, text: impl Fn(T) -> String) -> Vec<Row> {
    let notable = volumes.into_iter().filter(|row| row.1.share_of(total) >= NOTABLE);
    let rows = notable.map(|(value, volume)| Row { value: text(value), volume });
    let share = |row: &Row| row.volume.share_of(total);
    rows.sorted_by(|a, b| share(b).total_cmp(&share(a)).then(a.value.cmp(&b.value))).collect()
}

/// Returns the notable values of each field. Fields without one are left out.
pub fn breakdowns(samples: &[&Sample]) -> Vec<Breakdown> {
    let total = Volume::of(samples);
    let by = |field, text: fn(u32) -> String| {
        (field, rows(volumes(samples, |sample| sample.value(field)), total, text))
    };
    let flags = |bits| match TcpFlags::names_of(bits as u8).join(",") {
        names if names.is_empty() => "none".into(),
        names => names,
    };
    let protocols = volumes(samples, |sample| sample.value(Field::Proto).map(|_| sample.proto()));
    let not_ip = volumes(samples, |sample| {
        sample.value(Field::EtherType).filter(|_| !sample.is(Packet::IP))
    });
    let fragments =
        volumes(samples, |sample| sample.value(Field::Fragment).filter(|&kind| kind != 0));
    let states = volumes(samples, |sample| sample.value(Field::State).map(|_| sample.state.word()));
    let all = [
        (Field::Proto, rows(protocols, total, |proto| proto.to_string())),
        (Field::EtherType, rows(not_ip, total, |number| EtherType(number).to_string())),
        (Field::State, rows(states, total, String::from)),
        by(Field::Sport, |port| port.to_string()),
        by(Field::Dport, |port| port.to_string()),
        by(Field::TcpFlags, flags),
        by(Field::IcmpType, |number| (number & 0xFF).to_string()),
        (Field::Length, lengths(samples, total)),
        (
            Field::Fragment,
            rows(fragments, total, |kind| if kind == 1 { "first" } else { "later" }.into()),
        ),
        (Field::Src, prefixes(samples, total, Sample::src)),
        (Field::Dst, prefixes(samples, total, Sample::dst)),
    ];
    let filled = all.into_iter().filter(|breakdown| !breakdown.1.is_empty());
    filled.map(|(field, rows)| Breakdown { field, rows }).collect()
}

fn lengths(samples: &[&Sample], total: Volume) -> Vec<Row> {
    let singles = volumes(samples, |sample| sample.value(Field::Length));
    let range = |length: u32| match LENGTH_RANGES.partition_point(|&start| start <= length) {
        _ if singles[&length].share_of(total) >= HEAVY => (length, length),
        next => {
            (LENGTH_RANGES[next - 1], LENGTH_RANGES.get(next).map_or(0xFFFF, |start| start - 1))
        }
    };
    let text =
        |(first, last)| if first == last { format!("{first}") } else { format!("{first}-{last}") };
    rows(volumes(samples, |sample| sample.value(Field::Length).map(range)), total, text)
}

/// Counts each packet under the longest prefix of its address that has a [`HEAVY`] share.
fn prefixes(
    samples: &[&Sample],
    total: Volume,
    address: fn(&Sample) -> Option<Prefix>,
) -> Vec<Row> {
    let (mut left, mut found) = (samples.to_vec(), HashMap::new());
    for (v4, v6) in [(32, 128), (24, 64), (16, 48), (8, 32), (0, 0)] {
        let prefix = |sample: &Sample| {
            address(sample)
                .map(|host| host.widened(if host.family() == Family::V4 { v4 } else { v6 }))
        };
        let mut heavy = volumes(&left, prefix);
        heavy.retain(|_, volume| v4 == 0 || volume.share_of(total) >= HEAVY);
        left.retain(|sample| prefix(sample).is_some_and(|prefix| !heavy.contains_key(&prefix)));
        found.extend(heavy);
    }
    rows(found, total, |prefix| prefix.to_string())
}
