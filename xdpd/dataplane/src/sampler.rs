//! The sampler's program and its ring, and the pace at which it picks packets.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use aya::maps::{MapData, RingBuf};
use xdpd_abi::context::ContextRoom;
use xdpd_abi::fields::Field;
use xdpd_abi::sampling::{STRIDES_OFFSET, Sampled, Stride, Strides};
use xdpd_abi::settings::Settings;
use xdpd_policy::error::{Context, Result};

use super::banks::RuleMap;
use super::binding::Kernel;
use super::flows::Flows;
use super::lease::Lease;
use super::loader::{Program, load_xdp};
use super::ring;
use crate::sys::mapped::MappedArray;

const RING_BYTES: u32 = 1 << 20;
const DOING: &str = "cannot set up the sampler";

/// The first step, and then each stratum.
pub const STEPS: usize = size_of::<Strides>() / size_of::<Stride>();

/// How one step picks on each CPU.
#[derive(Clone, Copy)]
pub struct Pace {
    /// One packet in so many.
    pub mean: u32,
    /// So many picks until the program slows down by itself.
    pub credit: u32,
}

/// It is loaded with every policy, so that a reader's start only sets a flag.
pub struct SampleStage {
    _program: Program,
    pub slot: Lease,
}

pub struct Sampler {
    ring: OwnedFd,
    reader: Mutex<RingBuf<MapData>>,
    contexts: Arc<MappedArray>,
    is_on: AtomicBool,
    /// Without the table of flows, and with it.
    stages: Mutex<[Weak<SampleStage>; 2]>,
}

impl Sampler {
    pub(super) fn new(contexts: Arc<MappedArray>) -> Result<Self> {
        let ring = ring::create("xdpd_samples", RING_BYTES).context(DOING)?;
        let (reader, (is_on, stages)) = (ring::reader(&ring)?.into(), Default::default());
        Ok(Self { ring, reader, contexts, is_on, stages })
    }

    /// Policies share one for as long as they agree on whether there are flows.
    pub(super) fn stage(&self, kernel: &Kernel, has_flows: bool) -> Result<Arc<SampleStage>> {
        let mut stages = self.stages.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(stage) = stages[usize::from(has_flows)].upgrade() {
            return Ok(stage);
        }
        let constants = RuleMap::without_rules(kernel.secret)?;
        let tables = constants.settings(Default::default());
        let listener = kernel.listener_if(has_flows);
        let mut settings =
            Settings { tables, listener, only_looks: 1, ..kernel.dispatch.settings() };
        settings.uses.fields[Field::State as usize] = 1;
        let flows = has_flows.then(|| Flows::open(&kernel.flows)).transpose()?;
        let mut maps = vec![kernel.dispatch.programs(), ("SAMPLES", self.ring.as_fd())];
        maps.extend(flows.iter().flat_map(Flows::maps));
        let program = load_xdp(&mut kernel.loader.object(&settings, &maps, &[])?, "xdpd_sample")?;
        let slot = kernel.dispatch.lease_stage()?;
        kernel.dispatch.point(slot.number(), &program).context(DOING)?;
        let stage = Arc::new(SampleStage { _program: program, slot });
        stages[usize::from(has_flows)] = Arc::downgrade(&stage);
        Ok(stage)
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(SeqCst)
    }

    /// It takes effect once the dataplane has refreshed its selectors.
    pub fn switch(&self, is_on: bool) {
        self.is_on.store(is_on, SeqCst);
    }

    /// A race with a program costs at most one sample's weight.
    pub fn set_pace(&self, paces: [Pace; STEPS]) {
        for room in self.contexts.chunks(size_of::<ContextRoom>() / 4) {
            let strides = room[STRIDES_OFFSET / 4..].chunks(size_of::<Stride>() / 4);
            for (stride, Pace { mean, credit }) in strides.zip(paces) {
                let word = |offset: usize| &stride[offset / 4];
                word(offset_of!(Stride, mean)).store(mean, SeqCst);
                word(offset_of!(Stride, credit)).store(credit, SeqCst);
                // What was counted at a flood's pace must not go to the calm packet that follows it.
                if word(offset_of!(Stride, due)).load(SeqCst) >= 2 * mean {
                    word(offset_of!(Stride, count)).store(0, SeqCst);
                    word(offset_of!(Stride, due)).store(mean, SeqCst);
                }
            }
        }
    }

    /// What is in the ring.
    pub fn take(&self) -> Vec<Arc<Sampled>> {
        let mut reader = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || bytemuck::try_pod_read_unaligned(&reader.next()?).ok().map(Arc::new);
        std::iter::from_fn(next).take(RING_BYTES as usize / size_of::<Sampled>()).collect()
    }
}
