//! What goes into a step of the guard, and what comes out.

use xdpd_lists::Prefix;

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
    pub settings: &'a xdpd_policy::Guard,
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
    /// Part of a flood passes, for this reason.
    Unstopped {
        destination: Prefix,
        reason: &'static str,
    },
    AttackEnded {
        destination: Prefix,
    },
}

/// An address that is attacked, or over the threshold without any evidence of an attack.
#[derive(Clone, Copy, Debug)]
pub struct DestinationStatus {
    pub address: Prefix,
    pub is_attacked: bool,
    /// Per second, outside established exchanges.
    pub rate: Volume,
}
