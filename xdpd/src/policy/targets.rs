//! Interfaces, pools and forwards. Every field is optional, so that one layer can override another.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::action::Action;
use super::name::DeviceName;
use super::text::{AnyOf, keywords};
use super::values::Span;
use crate::error::{Result, error};

/// Settings of which one layer gives some fields and another the rest.
pub trait Overlay: Clone + Default + PartialEq {
    /// These fields, and where one is missing, that of `base`.
    fn over(&self, base: &Self) -> Self;
    /// The keys of the fields that are given.
    fn given(&self) -> Vec<&'static str>;
}

macro_rules! settings {
    ($name:ident { $($field:ident: $type:ty),+ $(,)? }) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>),+
        }

        impl Overlay for $name {
            fn over(&self, base: &Self) -> Self {
                Self { $($field: self.$field.as_ref().or(base.$field.as_ref()).cloned()),+ }
            }

            fn given(&self) -> Vec<&'static str> {
                let keys = [$(self.$field.as_ref().map(|_| stringify!($field))),+];
                keys.into_iter().flatten().collect()
            }
        }
    };
}

keywords!(Mode, "a mode": Auto = "auto", Native = "native", Generic = "generic");

settings!(Interface {
    mode: Mode,
    default: Action,
    malformed: Action,
    neighbors: Action,
    block: bool,
    promiscuous: bool,
});

impl Interface {
    pub fn mode(&self) -> Mode {
        self.mode.unwrap_or_default()
    }

    /// The actions `default`, `malformed` and `neighbors`, each with its key.
    pub fn actions(&self) -> [(&'static str, &Action); 3] {
        [
            ("default", self.default.as_ref().unwrap_or(&Action::Pass)),
            ("malformed", self.malformed.as_ref().unwrap_or(&Action::Drop)),
            ("neighbors", self.neighbors.as_ref().unwrap_or(&Action::Pass)),
        ]
    }

    pub fn blocks(&self) -> bool {
        self.block.unwrap_or(true)
    }

    pub fn is_promiscuous(&self) -> bool {
        self.promiscuous.unwrap_or(false)
    }
}

keywords! {
    PoolBalance, "a way to balance a pool":
    Flow = "flow", Source = "src", RoundRobin = "round-robin",
}

settings!(Pool { cpus: Cpus, queue_size: u32, balance: PoolBalance });

impl Pool {
    const MAX_QUEUE_SIZE: u32 = 16_384;

    pub fn queue_size(&self) -> u32 {
        self.queue_size.unwrap_or(2048)
    }

    pub fn balance(&self) -> PoolBalance {
        self.balance.unwrap_or_default()
    }

    pub fn validate(&self) -> Result<()> {
        if self.cpus.is_none() {
            return Err(error!(Invalid, "it has no cpus; give a list like 2-5"));
        }
        if !(1..=Self::MAX_QUEUE_SIZE).contains(&self.queue_size()) {
            let cause = error!(Invalid, "queue_size goes from 1 to {}", Self::MAX_QUEUE_SIZE);
            return Err(cause.at(&["queue_size"]));
        }
        Ok(())
    }
}

keywords!(ForwardBalance, "a way to balance a forward": Flow = "flow");

settings!(Forward { devices: AnyOf<DeviceName>, balance: ForwardBalance });

impl Forward {
    pub fn devices(&self) -> &[DeviceName] {
        self.devices.as_deref().unwrap_or_default()
    }

    pub fn balance(&self) -> ForwardBalance {
        self.balance.unwrap_or_default()
    }

    pub fn validate(&self) -> Result<()> {
        if self.devices().is_empty() {
            return Err(error!(Invalid, "it has no devices; name at least one"));
        }
        match self.devices().iter().duplicates().next() {
            Some(twice) => Err(error!(Invalid, "it names {twice} twice").at(&["devices"])),
            None => Ok(()),
        }
    }
}

/// CPU numbers, written as the kernel does: `2-5,8`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpus(pub BTreeSet<u32>);

type CpuSpans = AnyOf<Span<8191>>;

impl From<CpuSpans> for Cpus {
    fn from(spans: CpuSpans) -> Self {
        Self(spans.iter().unique().flat_map(|span| span.range()).collect())
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        CpuSpans::parse(&[text]).map(Self::from)
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.iter().map(|&cpu| (cpu, cpu)).coalesce(|run, next| {
            if run.1 + 1 == next.0 { Ok((run.0, next.1)) } else { Err((run, next)) }
        });
        let written = |(a, z)| if a == z { format!("{a}") } else { format!("{a}-{z}") };
        f.write_str(&runs.map(written).join(","))
    }
}

impl Serialize for Cpus {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cpus {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        CpuSpans::deserialize(input).map(Self::from)
    }
}
