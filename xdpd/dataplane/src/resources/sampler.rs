//! The sampler's ring buffer, and its sampling rates.

use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use aya::maps::{MapData, RingBuf};
use parking_lot::Mutex;
use xdpd_abi::context::ContextArea;
use xdpd_abi::maps::SAMPLES;
use xdpd_abi::sampling::{STRIDES_OFFSET, Sampled, Stride, Strides};
use xdpd_policy::error::{Context, Result};

use crate::maps::bindings::Bindings;
use crate::maps::{create, ring};
use crate::sys::mapped::MappedArray;

/// The number of sampling rates: one for all packets, then one to thin each `Stratum` further.
pub const STEPS: usize = size_of::<Strides>() / size_of::<Stride>();

/// One sampling rate, which each CPU applies by itself.
#[derive(Clone, Copy)]
pub struct SamplingRate {
    /// On average, one packet in this many is picked.
    pub mean: u32,
    /// After this many picks, the program lowers the rate without waiting for the daemon.
    pub credit: u32,
}

pub struct Sampler {
    ring: OwnedFd,
    reader: Mutex<RingBuf<MapData>>,
    contexts: Arc<MappedArray<AtomicU32>>,
    is_on: AtomicBool,
}

impl Sampler {
    pub(crate) fn new(contexts: Arc<MappedArray<AtomicU32>>) -> Result<Self> {
        let ring = create::unpinned(SAMPLES).context("cannot set up the sampler")?;
        Ok(Self { reader: ring::reader(&ring)?.into(), ring, contexts, is_on: false.into() })
    }

    pub(crate) fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(SAMPLES, &self.ring);
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(SeqCst)
    }

    /// Turns sampling on or off. This takes effect at the next `Dataplane::refresh_selectors`.
    pub fn switch(&self, is_on: bool) {
        self.is_on.store(is_on, SeqCst);
    }

    /// Writes the rates into every CPU's context. At worst, a race gives one sample a wrong weight.
    pub fn set_rates(&self, rates: [SamplingRate; STEPS]) {
        for area in self.contexts.chunks(size_of::<ContextArea>() / 4) {
            let strides = area[STRIDES_OFFSET / 4..].chunks(size_of::<Stride>() / 4);
            for (stride, SamplingRate { mean, credit }) in strides.zip(rates) {
                let word = |offset: usize| &stride[offset / 4];
                word(offset_of!(Stride, mean)).store(mean, SeqCst);
                word(offset_of!(Stride, credit)).store(credit, SeqCst);
                // After a flood, restart the count, or the next sample would get a flood's weight.
                if word(offset_of!(Stride, due)).load(SeqCst) >= 2 * mean {
                    word(offset_of!(Stride, count)).store(0, SeqCst);
                    word(offset_of!(Stride, due)).store(mean, SeqCst);
                }
            }
        }
    }

    /// Takes the samples that are in the ring, without waiting.
    pub fn take(&self) -> Vec<Arc<Sampled>> {
        let mut reader = self.reader.lock();
        let next = || bytemuck::try_pod_read_unaligned(&reader.next()?).ok().map(Arc::new);
        std::iter::from_fn(next).take(SAMPLES.entries as usize / size_of::<Sampled>()).collect()
    }
}
