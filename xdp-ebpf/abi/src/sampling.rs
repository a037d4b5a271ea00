//! The one sampler, which serves `top`, `traffic`, the guard and sFlow.
//!
//! It picks packets in two steps. The first only counts, so a packet that is not picked costs
//! almost nothing. The second thins each [`Stratum`] at its own rate, so that a download, or a
//! flood that is already dropped, does not crowd out the samples of a smaller flood that passes.

use bytemuck::{Pod, Zeroable};

use crate::context::{Context, ContextArea, Packet, Trace};
use crate::inspection::State;
use crate::outcomes::Outcome;

/// Enough for a VLAN tag, IPv6, TCP with options, and the start of the payload.
pub const SAMPLED_BYTES: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stratum {
    Stopped,
    Established,
    Unsolicited,
}

impl Stratum {
    pub const ALL: [Self; 3] = [Self::Stopped, Self::Established, Self::Unsolicited];

    /// `outcome` is an [`Outcome`] as a number, and `state` returns a [`State`] as a number.
    #[inline(always)]
    pub fn of(outcome: u32, state: impl FnOnce() -> u32) -> Self {
        if Outcome::stops(outcome) {
            return Self::Stopped;
        }
        let state = state();
        let is_known = state == State::Established as u32 || state == State::Related as u32;
        if is_known { Self::Established } else { Self::Unsolicited }
    }
}

/// One sampling step on one CPU. The daemon sets `mean` and `credit` several times a second.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Stride {
    /// Packets since the last pick.
    pub count: u32,
    /// The count at which to pick again. It is random, so as not to lock onto periodic traffic.
    pub due: u32,
    pub mean: u32,
    /// Picks left until the program itself doubles `mean`, the average gap. Doubling slows sampling
    /// when a flood starts, and makes it fade out while the daemon is down.
    pub credit: u32,
}

impl Stride {
    pub const MAX_MEAN: u32 = 1 << 24;
    pub const CREDIT_AFTER_DOUBLING: u32 = 32;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Strides {
    pub first: Stride,
    pub strata: [Stride; Stratum::ALL.len()],
}

/// The strides are at the end of each CPU's [`ContextArea`].
pub const STRIDES_OFFSET: usize = size_of::<ContextArea>() - size_of::<Strides>();

const _: () = assert!(size_of::<Context>() <= STRIDES_OFFSET);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sampled {
    pub packet: Packet,
    pub trace: Trace,
    /// How many packets this sample represents.
    pub weight: u32,
    /// Not zero if the host has recently answered from the packet's UDP destination port.
    pub is_served: u16,
    /// Not zero for the ACK that completes a connection to one of the host's listeners.
    pub ends_handshake: u16,
    /// The start of the frame. Bytes past the frame's end are not written.
    pub frame: [u8; SAMPLED_BYTES],
}
