//! What goes into a step of the guard, and what comes out.

use std::time::Duration;

use xdpd_lists::Prefix;
use xdpd_policy::Networks;

use crate::evidence::StackCounts;
use crate::measures::Measure;
use crate::packets::{Sample, Volume};

/// Names one measure for as long as it is held, even if its rule changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MeasureId(pub u64);

/// What has happened on an interface since the previous step.
pub struct Observations<'a, H, M> {
    /// Each sample, with the measure whose rule the datapath says has stopped it.
    pub samples: Vec<(Sample, Option<MeasureId>)>,
    pub seconds: f64,
    pub counts: StackCounts,
    pub host: &'a H,
    /// The memory of sources.
    pub memory: &'a M,
    pub networks: &'a Networks,
    /// How long a rule stays once its flood has ended.
    pub hold: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    AttackStarted {
        destination: Prefix,
    },
    /// A measure is new or has changed. Only a probe is taken outside an attack.
    MeasureTaken {
        destination: Prefix,
        id: MeasureId,
        measure: Measure,
    },
    MeasureLifted {
        destination: Prefix,
        id: MeasureId,
    },
    /// One step of an attack that is going on: its traffic, that per second, and each measure's part.
    Flooded {
        destination: Prefix,
        volume: Volume,
        rate: Volume,
        stopped: Vec<(MeasureId, Volume)>,
    },
    /// An operator's own limit drops enough to count as an attack, and the guard has no other evidence.
    OverLimit {
        destination: Prefix,
    },
    /// Part of a flood passes, for this reason.
    Unstopped {
        destination: Prefix,
        reason: &'static str,
    },
    AttackEnded {
        destination: Prefix,
    },
}

impl Event {
    pub fn destination(&self) -> Prefix {
        match *self {
            Self::AttackStarted { destination }
            | Self::MeasureTaken { destination, .. }
            | Self::MeasureLifted { destination, .. }
            | Self::Flooded { destination, .. }
            | Self::OverLimit { destination }
            | Self::Unstopped { destination, .. }
            | Self::AttackEnded { destination } => destination,
        }
    }
}

/// An address or a prefix that is attacked, or an address that is over the threshold without any evidence of an attack.
#[derive(Clone, Copy, Debug)]
pub struct DestinationStatus {
    pub address: Prefix,
    pub is_attacked: bool,
    /// Per second, outside established exchanges.
    pub rate: Volume,
}
