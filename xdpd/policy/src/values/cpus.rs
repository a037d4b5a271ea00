//! Lists of CPUs.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use derive_more::Display;
use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::fields::{Span, UpTo};
use crate::text::{AnyOf, OneOrMore};

/// CPU numbers, written as the kernel does: `2-5,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cpus(pub BTreeSet<u32>);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spans = AnyOf::<UpTo<8191>>::parse(&[text])?;
        // Each CPU is visited once, however many of the spans overlap.
        let (mut cpus, mut next) = (BTreeSet::new(), 0);
        for (first, last) in spans.iter().map(|span| span.range().into_inner()).sorted() {
            cpus.extend(first.max(next)..=last);
            next = next.max(last + 1);
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.iter().map(|&cpu| (cpu, cpu)).coalesce(|run, next| {
            if run.1 + 1 == next.0 { Ok((run.0, next.1)) } else { Err((run, next)) }
        });
        f.write_str(&runs.map(|(first, last)| Span { first, last }).join(","))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum PoolCpus {
    /// The CPUs on the NIC's NUMA node that do not serve its interrupts.
    #[display("auto")]
    Auto,
    Listed(Cpus),
}

impl FromStr for PoolCpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            _ => text.parse().map(Self::Listed).map_err(|why| format!("{why}, or auto")),
        }
    }
}

impl Serialize for PoolCpus {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

/// Also takes a number, or a list like `[2, "4-5"]`.
impl<'de> Deserialize<'de> for PoolCpus {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let parse = &|text: &str| Ok(text.split(',').map(|part| part.trim().to_owned()).collect());
        let text = input.deserialize_any(OneOrMore { parse, takes_booleans: false })?.join(",");
        text.parse().map_err(serde::de::Error::custom)
    }
}
