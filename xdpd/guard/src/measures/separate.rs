//! Finds matches that a flood has and a service's real requests have not.
//!
//! These never say that something is a flood. They only narrow a measure that evidence calls for.

use itertools::Itertools;
use xdpd_abi::fields::Field;

use crate::packets::sample::{has_senders, heavy_hitters, share};
use crate::packets::signature::{CommonBytes, common_bytes};
use crate::packets::{Sample, Signature};

/// A signature is worth a rule if it has this share of a flood.
const MIN_SHARE: f64 = 0.2;
/// A match is added to a signature if nearly all of the signature's packets have it. The rest may
/// be real requests that were lost.
const NEARLY_ALL: f64 = 0.9;
const MAX_VALUES: usize = 16;
/// A protocol's magic number is sought only among this many bytes, which the fast path can test.
const MAGIC_BYTES: usize = 8;

/// Whether at least three samples have something in common. Fewer may be chance.
fn repeats(flood: &[&Sample], has_it: impl Fn(&Sample) -> bool) -> bool {
    flood.iter().filter(|sample| has_it(sample)).nth(2).is_some()
}

/// Matches the few values of a field that much of the flood has, and no real request.
fn heavy_values(
    field: Field,
    min_share: f64,
    flood: &[&Sample],
    real: &[&Sample],
) -> Option<Signature> {
    let heavy = heavy_hitters(flood, min_share, |sample| sample.value(field)).into_iter();
    let is_unreal = |&value: &u32| real.iter().all(|sample| sample.value(field) != Some(value));
    let values = heavy
        .map(|hitter| hitter.0)
        .filter(|&value| repeats(flood, |sample| sample.value(field) == Some(value)))
        .filter(is_unreal)
        .take(MAX_VALUES)
        .collect_vec();
    (!values.is_empty()).then(|| Signature::default().with_numbers(field, values))
}

pub fn few_sources(flood: &[&Sample], real: &[&Sample]) -> Option<Signature> {
    let source_of = |sample: &Sample| sample.src().map(|source| source.widened(64));
    let heavy = heavy_hitters(flood, 0.01, source_of).into_iter().map(|hitter| hitter.0);
    let heavy = heavy.filter(|&source| repeats(flood, |sample| source_of(sample) == Some(source)));
    let is_unreal = |source: &xdpd_lists::Prefix| {
        !real.iter().filter_map(|sample| sample.src()).any(|own| source.contains(own))
    };
    let sources = heavy.filter(is_unreal).take(MAX_VALUES).sorted();
    let signature = Signature::default().try_with(Field::Src, sources)?;
    (!has_senders(flood, 4 * MAX_VALUES) && signature != Signature::default()).then_some(signature)
}

/// Matches the lengths that are well outside those of the real requests. Real ones are compared
/// without their IP header, since they may be of the other family.
pub fn unusual_lengths(flood: &[&Sample], real: &[&Sample]) -> Option<Signature> {
    let first = flood.first()?;
    let header = first.value(Field::Length)?.saturating_sub(first.packet.transport_length.into());
    let lengths = real.iter().map(|sample| u32::from(sample.packet.transport_length));
    let (shortest, longest) = lengths.minmax().into_option()?;
    let usual = (
        header + (shortest * 3 / 4).saturating_sub(8),
        (header + longest * 5 / 4 + 16).min(0xFFFE),
    );
    Some(Signature::default().with(Field::Length, [format!("!{}-{}", usual.0, usual.1)]))
}

/// Matches the range of lengths that the flood has, if no real request is inside it.
fn length_range(flood: &[&Sample], real: &[&Sample]) -> Option<Signature> {
    let unusual = unusual_lengths(flood, real)?.select(flood);
    let (first, last) =
        unusual.iter().filter_map(|sample| sample.value(Field::Length)).minmax().into_option()?;
    // The samples may have missed the ends of the range.
    let margin = (last - first).div_ceil(32);
    let range = format!("{}-{}", first.saturating_sub(margin), (last + margin).min(0xFFFF));
    Some(Signature::default().with(Field::Length, [range]))
}

/// Matches payloads that lack the bytes which all real requests start with. Zero bytes are left
/// out, since they may be the high bytes of a counter.
fn foreign_payload(flood: &[&Sample], real: &[&Sample]) -> Option<Signature> {
    let mut magic = common_bytes(real, 1.0).0.map(|byte| byte.filter(|&value| value != 0));
    magic[MAGIC_BYTES..].fill(None);
    let magic = CommonBytes(magic);
    let (pattern, length) = (magic.pattern()?, magic.known().count());
    // A request that differs in one byte may just be of another type.
    let is_foreign = |sample: &Sample| {
        let differing =
            magic.known().filter(|&(offset, byte)| sample.payload().get(offset) != Some(&byte));
        4 * differing.count() >= 3 * length
    };
    let signature = Signature::default().with(Field::Payload, [format!("!{pattern}")]);
    (share(&signature.select(flood), is_foreign) > NEARLY_ALL).then_some(signature)
}

fn own_payload(flood: &[&Sample]) -> Option<Signature> {
    let mut bytes = common_bytes(flood, NEARLY_ALL);
    bytes.0[MAGIC_BYTES..].fill(None);
    Some(Signature::default().with(Field::Payload, [bytes.longest_run().pattern()?]))
}

/// The single matches that hold for no real request, from the narrowest to the widest.
fn marks(flood: &[&Sample], real: &[&Sample]) -> Vec<Signature> {
    let is_tcp = flood.first().is_some_and(|sample| sample.value(Field::TcpFlags).is_some());
    // Real clients choose their ports at random, so a port that many senders share is a mark.
    let ports = heavy_values(Field::Sport, 0.02, flood, real).filter(|_| has_senders(flood, 8));
    let all = match is_tcp {
        true => vec![
            ports,
            heavy_values(Field::TcpWindow, 0.1, flood, real),
            heavy_values(Field::Length, 0.1, flood, real),
        ],
        false => vec![
            ports,
            heavy_values(Field::Length, 0.05, flood, real),
            length_range(flood, real),
            own_payload(flood),
            foreign_payload(flood, real),
        ],
    };
    all.into_iter()
        .flatten()
        .filter(|mark| !real.iter().any(|sample| mark.accepts(sample)))
        .collect()
}

fn coverage(signature: &Signature, flood: &[&Sample]) -> f64 {
    share(flood, |sample| signature.accepts(sample))
}

/// Returns the narrowest signature for the largest part of the flood that has one.
pub fn narrowest(flood: &[&Sample], real: &[&Sample]) -> Option<Signature> {
    let marks = marks(flood, real);
    let best = marks.iter().map(|mark| coverage(mark, flood)).fold(0.0, f64::max);
    let first =
        marks.iter().find(|mark| coverage(mark, flood) >= 0.95 * best && best >= MIN_SHARE)?;
    let part = first.select(flood);
    let along = marks.iter().rev().filter(|mark| coverage(mark, &part) >= 0.98);
    // Where two marks are on one field, the narrower one is added later, and stays.
    Some(along.fold(Signature::default(), |all, mark| all.and(mark)).and(first))
}

/// Returns a signature that says what real requests are not, for a flood that keeps changing.
pub fn widest(flood: &[&Sample], real: &[&Sample]) -> Option<Signature> {
    let (lengths, payload) = (unusual_lengths(flood, real), foreign_payload(flood, real));
    [payload, lengths]
        .into_iter()
        .flatten()
        .find(|signature| coverage(signature, flood) >= NEARLY_ALL)
}
