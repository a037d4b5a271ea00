//! Finds a flood's *marks*: match field values that set it apart from its class's calm traffic.
//!
//! A surge of real clients also differs from calm traffic: in its sources, its hop limits, and the
//! counters and clocks in its payloads. So none of those counts as a mark.

use itertools::Itertools;
use xdpd_abi::fields::Field;

use crate::class::{Class, Kind};
use crate::sample::{Sample, heavy_hitters, share};
use crate::signature::{CommonBytes, Signature, common_bytes};

/// With fewer calm samples there is nothing to compare with.
pub const MIN_CALM: usize = 8;
const MANY_SENDERS: usize = 8;
/// A value is no mark if more than this share of the calm traffic has it.
const RARE: f64 = 0.2;
/// Servers send from ports below this one, and few clients do.
const FIRST_CLIENT_PORT: u32 = 1024;
const DHCP_CLIENT_PORTS: [u32; 2] = [68, 546];
/// Reflected packets are at least this long, or they would amplify too little.
const AMPLIFIED: u32 = 256;

pub struct Mark {
    pub signature: Signature,
    /// Whether the mark proves a flood by itself, whatever the senders and the calm traffic are.
    pub is_conclusive: bool,
}

pub fn have_many_senders(samples: &[&Sample]) -> bool {
    samples.iter().map(|sample| sample.sender()).unique().nth(MANY_SENDERS - 1).is_some()
}

/// `sees_answers` is false if replies to real requests would look unsolicited too.
pub fn find(class: Class, flood: &[&Sample], calm: &[&Sample], sees_answers: bool) -> Vec<Mark> {
    let is_rare = |field, value| {
        calm.is_empty() || share(calm, |sample| sample.value(field) == Some(value)) <= RARE
    };
    let heavy = |field, min_share| {
        let values = heavy_hitters(flood, min_share, |sample| sample.value(field))
            .into_iter()
            .map(|hitter| hitter.0);
        values.filter(move |&value| is_rare(field, value))
    };
    let with = |field, value| {
        flood.iter().copied().filter(|sample| sample.value(field) == Some(value)).collect_vec()
    };
    let one_of = |field, values: Vec<u32>| {
        (!values.is_empty()).then(|| Signature::default().with_numbers(field, values))
    };
    let (reflectors, mut fixed_ports): (Vec<_>, Vec<_>) =
        heavy(Field::Sport, 0.01).partition(|&port| {
            class.kind == Kind::Datagram
                && sees_answers
                && is_reflected(port, &with(Field::Sport, port), calm.len() >= MIN_CALM)
        });
    let reflection =
        one_of(Field::Sport, reflectors).map(|signature| Mark { signature, is_conclusive: true });
    if calm.len() < MIN_CALM {
        return reflection.into_iter().collect();
    }

    // Real clients pick random source ports, so a port that many senders share is a mark.
    fixed_ports.retain(|&port| have_many_senders(&with(Field::Sport, port)));
    let mut marks = vec![one_of(Field::Sport, fixed_ports)];
    if class.is_tcp() {
        let fields = [Field::Length, Field::TcpFlags, Field::TcpWindow];
        marks.extend(fields.map(|field| one_of(field, heavy(field, 0.1).collect())));
    } else {
        let is_odd = |&length: &u32| is_odd_length(with(Field::Length, length)[0], calm);
        marks.push(one_of(Field::Length, heavy(Field::Length, 0.1).filter(is_odd).collect()));
        marks.push(one_of(
            Field::Fragment,
            heavy(Field::Fragment, 0.1).filter(|&kind| kind != 0).collect(),
        ));
        marks.push(foreign_payload(flood, calm));
    }
    let marks =
        marks.into_iter().flatten().map(|signature| Mark { signature, is_conclusive: false });
    reflection.into_iter().chain(marks).collect()
}

/// Whether packets from this source port are answers that nobody here has asked for. Peers such as
/// those of NTP and IKE use one port at both ends, and are spared. A low port counts only when calm
/// traffic is known, because some senders, such as syslog clients, do use one.
fn is_reflected(port: u32, samples: &[&Sample], knows_calm: bool) -> bool {
    let are_large =
        || share(samples, |sample| sample.value(Field::Length) >= Some(AMPLIFIED)) > 0.5;
    !DHCP_CLIENT_PORTS.contains(&port)
        && share(samples, |sample| sample.value(Field::Dport) == Some(port)) < 0.5
        && (knows_calm && port < FIRST_CLIENT_PORT || have_many_senders(samples) && are_large())
}

/// Whether the sample's length is rare in calm traffic. Similar lengths count as the same, unless
/// all calm packets have one length.
fn is_odd_length(sample: &Sample, calm: &[&Sample]) -> bool {
    // Leave out the IP header, so that IPv4 and IPv6 lengths are comparable.
    let length = |packet: &Sample| u32::from(packet.packet.transport_length);
    let usual = heavy_hitters(calm, 0.0, |packet| Some(length(packet)));
    let is_near = |&(usual, _): &(u32, f64)| usual.abs_diff(length(sample)) <= 16 + usual / 4;
    match usual.len() {
        1 => usual[0].0 != length(sample),
        _ => {
            usual.iter().filter(|hitter| is_near(hitter)).map(|hitter| hitter.1).sum::<f64>()
                <= RARE
        }
    }
}

/// Matches payloads that lack the bytes which nearly every calm request has, such as a protocol's
/// magic number. Zero bytes are ignored, since they may be the high bytes of a counter.
fn foreign_payload(flood: &[&Sample], calm: &[&Sample]) -> Option<Signature> {
    let magic =
        CommonBytes(common_bytes(calm, 0.95).0.map(|byte| byte.filter(|&value| value != 0)));
    let (pattern, length) = (magic.pattern()?, magic.known().count());
    let is_foreign = |sample: &&Sample| {
        let differing =
            magic.known().filter(|&(offset, byte)| sample.payload().get(offset) != Some(&byte));
        4 * differing.count() >= 3 * length
    };
    let other = Signature::default().with(Field::Payload, [format!("!{pattern}")]);
    let others = other.select(flood);
    (!others.is_empty() && share(&others, |sample| is_foreign(&sample)) > 0.9).then_some(other)
}
