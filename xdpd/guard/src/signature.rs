//! A rule's matches, in a form that can be tested against samples.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use xdpd_abi::fields::{FIRST_FRAGMENT, Field, Syntax};

use xdpd_policy::{Match, Pattern, Proto, RuleText, Sets, TcpFlags};

use crate::sample::{PAYLOAD_BYTES, Sample, heavy_hitters};

/// A match field is added to a rule if its few commonest values cover this share of the flood.
const NEARLY_ALL: f64 = 0.99;
const FEW_VALUES: usize = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signature(BTreeMap<Field, Match>);

impl FromIterator<Match> for Signature {
    fn from_iter<I: IntoIterator<Item = Match>>(matches: I) -> Self {
        Self(matches.into_iter().map(|condition| (condition.field(), condition)).collect())
    }
}

impl Signature {
    pub fn matches(&self) -> impl Iterator<Item = &Match> {
        self.0.values()
    }

    /// Sets a field's match to these values, written as in a rule. Does nothing without values.
    pub(crate) fn with(mut self, field: Field, values: impl IntoIterator<Item: ToString>) -> Self {
        let texts = values.into_iter().map(|value| value.to_string()).collect_vec();
        let parsed = Match::parse(field, &texts).expect("a sample's values are valid in a rule");
        self.0.extend(parsed.map(|condition| (field, condition)));
        self
    }

    /// Like `with`, for numbers from [`Sample::value`].
    pub(crate) fn with_numbers(self, field: Field, values: impl IntoIterator<Item = u32>) -> Self {
        let text = |value: u32| match field.syntax() {
            Syntax::Protocol => Proto(value).to_string(),
            Syntax::TcpFlags => TcpFlags::like(value as u8).to_string(),
            Syntax::IcmpType => (value & 0xFF).to_string(),
            Syntax::Fragment => ["false", "first", "later"][value as usize].into(),
            _ => value.to_string(),
        };
        self.with(field, values.into_iter().sorted().map(text))
    }

    /// Combines two signatures' matches. If both match on the same field, `other` wins.
    pub(crate) fn and(&self, other: &Self) -> Self {
        self.matches().chain(other.matches()).cloned().collect()
    }

    /// Returns the matches that are the same in both signatures.
    pub(crate) fn common(&self, other: &Self) -> Self {
        self.matches().filter(|&own| other.0.get(&own.field()) == Some(own)).cloned().collect()
    }

    /// Adds a match on each of `fields` in which nearly all the samples have the same few values.
    pub(crate) fn narrowed(mut self, samples: &[&Sample], fields: &[Field]) -> Self {
        fn few<T>(heavy: Vec<(T, f64)>) -> impl Iterator<Item = T> {
            let are_all =
                heavy.iter().take(FEW_VALUES).map(|hitter| hitter.1).sum::<f64>() >= NEARLY_ALL;
            heavy.into_iter().take(if are_all { FEW_VALUES } else { 0 }).map(|hitter| hitter.0)
        }
        // Skip IPv4-mapped addresses, which a rule would read as IPv4 addresses.
        let dst = |sample: &Sample| sample.dst().filter(|_| sample.packet.dst.high != 0);
        for &field in fields {
            self = match field {
                Field::Dst => self.with(field, few(heavy_hitters(samples, 0.1, dst)).sorted()),
                Field::Payload => {
                    // Keep the earlier values, since a `!` value may be what makes the rule safe.
                    let earlier = self.0.get(&field).map(Match::texts).unwrap_or_default();
                    let run = common_bytes(samples, NEARLY_ALL).longest_run().pattern();
                    self.with(field, run.iter().map(Pattern::to_string).chain(earlier))
                }
                _ => {
                    let value = |sample: &Sample| {
                        sample
                            .value(field)
                            .filter(|&number| field != Field::Fragment || number == FIRST_FRAGMENT)
                    };
                    self.with_numbers(field, few(heavy_hitters(samples, 0.1, value)))
                }
            };
        }
        self
    }

    pub fn accepts(&self, sample: &Sample) -> bool {
        // No signature names a set.
        static NO_SETS: Sets = Sets::new();
        let packet = sample.parsed();
        self.matches().all(|condition| condition.holds(&packet, &NO_SETS))
    }

    pub(crate) fn select<'a>(&self, samples: &[&'a Sample]) -> Vec<&'a Sample> {
        samples.iter().copied().filter(|sample| self.accepts(sample)).collect()
    }

    /// The matches as flags of `xdpctl rule add`, quoted for a shell.
    pub fn flags(&self) -> String {
        RuleText::of_matches(self.matches()).flags()
    }
}

/// As `xdpctl rule list` shows it.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&RuleText::of_matches(self.matches()).listing())
    }
}

/// By offset, the bytes that some payloads have in common.
pub(crate) struct CommonBytes(pub [Option<u8>; PAYLOAD_BYTES]);

/// Finds the bytes that at least `min_share` of the packets have at the same offset.
pub(crate) fn common_bytes(samples: &[&Sample], min_share: f64) -> CommonBytes {
    let (mut counts, mut total) = (vec![[0.0; 256]; PAYLOAD_BYTES], 0.0);
    for sample in samples {
        total += sample.weight;
        for (counts, &byte) in counts.iter_mut().zip(sample.payload()) {
            counts[usize::from(byte)] += sample.weight;
        }
    }
    let common = |offset: usize| {
        counts[offset].iter().position(|&count| count > 0.0 && count >= min_share * total)
    };
    CommonBytes(std::array::from_fn(|offset| common(offset).map(|byte| byte as u8)))
}

impl CommonBytes {
    pub fn known(&self) -> impl Iterator<Item = (usize, u8)> {
        self.0.iter().enumerate().filter_map(|(offset, byte)| Some((offset, (*byte)?)))
    }

    /// Keeps only the longest run of consecutive bytes. In a tie, the first run wins.
    fn longest_run(&self) -> Self {
        let run_at =
            |start| start..start + self.0[start..].iter().take_while(|byte| byte.is_some()).count();
        let run =
            (0..PAYLOAD_BYTES).rev().map(run_at).max_by_key(|run| run.len()).unwrap_or_default();
        Self(std::array::from_fn(|offset| self.0[offset].filter(|_| run.contains(&offset))))
    }

    /// Returns the bytes as a pattern, or `None` for a single byte, which says too little.
    pub fn pattern(&self) -> Option<Pattern> {
        let mut offsets = self.known().map(|known| known.0);
        let (first, last) = (offsets.next()?, offsets.last()?);
        let both =
            self.0[first..=last].iter().map(|common| common.map_or((0, 0), |byte| (byte, 0xFF)));
        let (bytes, mask) = both.unzip();
        Some(Pattern { offset: first as u16, bytes, mask })
    }
}
