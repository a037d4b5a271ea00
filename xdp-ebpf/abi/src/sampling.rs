//! The one sampler, which serves `top`, `traffic`, the guard and sFlow.
//!
//! It picks packets in two steps. The first only counts, and so costs the others next to nothing. The
//! second thins each [`Stratum`] by itself, so that a flood which is being dropped, or a download,
//! leaves room for the samples of a smaller flood that still passes.

use bytemuck::{Pod, Zeroable};

use crate::context::{Context, ContextRoom, Packet, Trace};
use crate::inspection::State;
use crate::outcomes::Outcome;

/// Enough for a tag, IPv6, TCP's options and the start of the payload.
pub const SAMPLED_BYTES: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stratum {
    Stopped,
    Established,
    Unsolicited,
}

impl Stratum {
    pub const ALL: [Self; 3] = [Self::Stopped, Self::Established, Self::Unsolicited];

    /// Takes the values of an [`Outcome`] and of a [`State`].
    #[inline(always)]
    pub fn of(outcome: u32, state: impl FnOnce() -> u32) -> Self {
        if Outcome::stops(outcome) {
            return Self::Stopped;
        }
        match state() {
            it if it == State::Established as u32 || it == State::Related as u32 => {
                Self::Established
            }
            _ => Self::Unsolicited,
        }
    }
}

/// One step on one CPU. The daemon sets its pace several times a second.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Stride {
    /// Packets since the last pick.
    pub count: u32,
    /// The count at which the next is picked. It is random, so as not to fall into step with a pattern.
    pub due: u32,
    pub mean: u32,
    /// Picks left until the program doubles `mean` by itself. That catches the start of a flood, and
    /// makes sampling fade out while the daemon is down.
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

/// They end each CPU's [`ContextRoom`].
pub const STRIDES_OFFSET: usize = size_of::<ContextRoom>() - size_of::<Strides>();

const _: () = assert!(size_of::<Context>() <= STRIDES_OFFSET);

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sampled {
    pub packet: Packet,
    pub trace: Trace,
    /// How many packets it stands for.
    pub weight: u32,
    /// Not zero if the host has lately answered from the UDP port that it is for.
    pub is_served: u16,
    /// Not zero for the ACK that completes a connection to one of the host's listeners.
    pub ends_handshake: u16,
    /// As far as the frame goes.
    pub frame: [u8; SAMPLED_BYTES],
}
