//! A rule's matches, in a form that can be tested against samples.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use xdpd_abi::fields::{FIRST_FRAGMENT, Field, Syntax};

use xdpd_policy::{Match, Pattern, Proto, RuleText, Sets, TcpFlags};

use super::sample::{PAYLOAD_BYTES, Sample, heavy_hitters};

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
    pub fn with(self, field: Field, values: impl IntoIterator<Item: ToString>) -> Self {
        self.try_with(field, values).expect("a sample's values are valid in a rule")
    }

    /// Like `with`, for values that a rule may refuse, such as a range of odd addresses.
    pub fn try_with(
        mut self,
        field: Field,
        values: impl IntoIterator<Item: ToString>,
    ) -> Option<Self> {
        let texts = values.into_iter().map(|value| value.to_string()).collect_vec();
        self.0.extend(Match::parse(field, &texts).ok()?.map(|condition| (field, condition)));
        Some(self)
    }

    pub fn without(mut self, field: Field) -> Self {
        self.0.remove(&field);
        self
    }

    /// Adds exclusions to a field's match.
    pub fn without_values(self, field: Field, values: impl Iterator<Item: fmt::Display>) -> Self {
        let texts = self.texts(field).into_iter().chain(values.map(|value| format!("!{value}")));
        self.with(field, texts)
    }

    fn texts(&self, field: Field) -> Vec<String> {
        self.0.get(&field).map(Match::texts).unwrap_or_default()
    }

    /// The single numbers that a field's match names.
    pub fn numbers(&self, field: Field) -> Vec<u32> {
        self.texts(field).iter().filter_map(|text| text.parse().ok()).collect()
    }

    /// The single numbers that a field's match excludes with `!`.
    pub fn negated_numbers(&self, field: Field) -> Vec<u32> {
        self.texts(field).iter().filter_map(|text| text.strip_prefix('!')?.parse().ok()).collect()
    }

    pub fn is_only(&self, field: Field, value: &str) -> bool {
        self.texts(field) == [value]
    }

    /// Like `with`, for numbers from [`Sample::value`].
    pub fn with_numbers(self, field: Field, values: impl IntoIterator<Item = u32>) -> Self {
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
    pub fn and(&self, other: &Self) -> Self {
        self.matches().chain(other.matches()).cloned().collect()
    }

    /// Adds a match on each of `fields` in which nearly all the samples have the same few values.
    pub fn narrowed(mut self, samples: &[&Sample], fields: &[Field]) -> Self {
        fn few<T>(heavy: Vec<(T, f64)>) -> impl Iterator<Item = T> {
            let are_all =
                heavy.iter().take(FEW_VALUES).map(|hitter| hitter.1).sum::<f64>() >= NEARLY_ALL;
            heavy.into_iter().take(if are_all { FEW_VALUES } else { 0 }).map(|hitter| hitter.0)
        }
        for &field in fields {
            self = match field {
                Field::Payload => {
                    self.with(field, common_bytes(samples, NEARLY_ALL).longest_run().pattern())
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

    pub fn select<'a>(&self, samples: &[&'a Sample]) -> Vec<&'a Sample> {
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
pub struct CommonBytes(pub [Option<u8>; PAYLOAD_BYTES]);

/// Finds the bytes that at least `min_share` of the packets have at the same offset.
pub fn common_bytes(samples: &[&Sample], min_share: f64) -> CommonBytes {
    let (mut counts, mut total) = (vec![[0.0; 256]; PAYLOAD_BYTES], 0.0);
    for sample in samples {
        total += sample.weight;
        for (counts, &byte) in counts.iter_mut().zip(sample.payload()) {
            counts[usize::from(byte)] += sample.weight;
        }
    }
    let common = |offset: usize| {
        counts[offset].iter().position(|&count| count > 0.0 && count >= (min_share - 1e-9) * total)
    };
    CommonBytes(std::array::from_fn(|offset| common(offset).map(|byte| byte as u8)))
}

impl CommonBytes {
    pub fn known(&self) -> impl Iterator<Item = (usize, u8)> {
        self.0.iter().enumerate().filter_map(|(offset, byte)| Some((offset, (*byte)?)))
    }

    /// Keeps only the longest run of consecutive bytes. In a tie, the first run wins.
    pub fn longest_run(&self) -> Self {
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
