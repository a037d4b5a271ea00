//! Hands the packets that the program copies out to the captures that asked for them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use aya::maps::{MapData, RingBuf};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use nix::poll::{PollFd, PollFlags, poll};
use xdpd_abi::context::OBSERVER_SLOT;
use xdpd_abi::observe::{Record, TAPS, Tap};
use xdpd_policy::error::{Context, Result, error};

use super::binding::Kernel;
use super::loader::load_xdp;
use crate::sys::bpf::{MapShape, create_map};
use crate::sys::mapped::MappedArray;

const RING_BYTES: u32 = 8 << 20;
const BACKLOG: usize = 4096;
const TAP_WORDS: usize = size_of::<Tap>() / 4;

pub type Copied = (Record, Vec<u8>);

struct Listener {
    tap: Tap,
    packets: SyncSender<Copied>,
    overflowed: Arc<AtomicU64>,
}

pub struct Observer {
    kernel: Arc<Kernel>,
    /// Held while the program is loaded or taken away, which the engine must not wait for.
    ring: Mutex<Option<Arc<Ring>>>,
    /// By position in the control map.
    listeners: Mutex<BTreeMap<usize, Listener>>,
    last_serial: AtomicU32,
}

/// It exists, and the observing program is loaded, only while something is being captured.
struct Ring {
    control: MappedArray,
    records: OwnedFd,
}

/// One capture. Dropping it stops the copying at once.
pub struct OpenTap {
    observer: Arc<Observer>,
    ring: Arc<Ring>,
    position: usize,
    overflowed: Arc<AtomicU64>,
    pub packets: Receiver<Copied>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer {
    pub(super) fn new(kernel: Arc<Kernel>) -> Self {
        let (ring, listeners, last_serial) = Default::default();
        Self { kernel, ring, listeners, last_serial }
    }

    /// Whether any capture wants packets of the interface with this slot.
    pub(super) fn watches(&self, slot: u32) -> bool {
        lock(&self.listeners).values().any(|it| [0, slot].contains(&it.tap.interface))
    }

    /// Blocks. Packets come once the dataplane has refreshed its selectors.
    pub fn open(self: &Arc<Self>, tap: Tap) -> Result<OpenTap> {
        let mut running = lock(&self.ring);
        let ring = match &*running {
            Some(ring) => ring.clone(),
            None => running.insert(self.start()?).clone(),
        };
        let mut listeners = lock(&self.listeners);
        let position = (0..TAPS).find(|position| !listeners.contains_key(position));
        let position = position
            .ok_or_else(|| error!(Exhausted, "{TAPS} captures are running, which is the limit"))?;
        let tap = Tap { serial: self.last_serial.fetch_add(1, SeqCst), ..tap };
        let ((sender, packets), overflowed) =
            (mpsc::sync_channel(BACKLOG), Arc::<AtomicU64>::default());
        listeners
            .insert(position, Listener { tap, packets: sender, overflowed: overflowed.clone() });
        // The first word switches the tap on, so it goes last.
        let words: [u32; TAP_WORDS] = bytemuck::cast(tap);
        let place = &ring.control[position * TAP_WORDS..][..TAP_WORDS];
        place.iter().zip(words).rev().for_each(|(word, value)| word.store(value, SeqCst));
        Ok(OpenTap { observer: self.clone(), ring, position, overflowed, packets })
    }

    fn start(self: &Arc<Self>) -> Result<Arc<Ring>> {
        let doing = "cannot set up a capture";
        let control = MappedArray::create("xdpd_taps", size_of::<Tap>() as u32, TAPS as u32)
            .context(doing)?;
        let kind = BPF_MAP_TYPE_RINGBUF as u32;
        let shape = MapShape { kind, value_size: 0, entries: RING_BYTES, flags: 0 };
        let records = create_map("xdpd_records", shape, None).context(doing)?;
        let data = MapData::from_fd(records.try_clone().context(doing)?).context(doing)?;
        let reader = RingBuf::try_from(aya::maps::Map::RingBuf(data)).context(doing)?;
        let ring = Arc::new(Ring { control, records });
        let (observer, weak) = (self.clone(), Arc::downgrade(&ring));
        std::thread::Builder::new()
            .name("capture".into())
            .spawn(move || deal(reader, &weak, &observer))
            .context(doing)?;

        let Kernel { loader, dispatch, .. } = &*self.kernel;
        let maps = [
            ("TAPS", ring.control.as_fd()),
            ("RECORDS", ring.records.as_fd()),
            dispatch.programs(),
        ];
        let mut object = loader.object(&dispatch.settings(), &maps, &[])?;
        dispatch.point(OBSERVER_SLOT, load_xdp(&mut object, "xdpd_observe")?).context(doing)?;
        Ok(ring)
    }
}

impl OpenTap {
    fn word(&self, offset: usize) -> &AtomicU32 {
        &self.ring.control[self.position * TAP_WORDS + offset / 4]
    }

    /// Packets that were chosen but lost, in the ring or on the way from it.
    pub fn skipped(&self) -> u64 {
        let at = (self.position * size_of::<Tap>() + std::mem::offset_of!(Tap, skipped)) / 8;
        self.ring.control.long_words()[at].load(SeqCst) + self.overflowed.load(SeqCst)
    }

    pub fn set_sample(&self, sample: u32) {
        self.word(std::mem::offset_of!(Tap, sample)).store(sample, SeqCst);
    }
}

impl Drop for OpenTap {
    fn drop(&mut self) {
        self.word(std::mem::offset_of!(Tap, outcomes)).store(0, SeqCst);
        let (observer, mut running) = (&self.observer, lock(&self.observer.ring));
        lock(&observer.listeners).remove(&self.position);
        let was_the_last = lock(&observer.listeners).is_empty();
        if was_the_last && observer.kernel.dispatch.clear(OBSERVER_SLOT).is_ok() {
            *running = None;
        }
    }
}

fn deal(mut reader: RingBuf<MapData>, ring: &Weak<Ring>, observer: &Observer) {
    while let Some(ring) = ring.upgrade() {
        let _ = poll(&mut [PollFd::new(ring.records.as_fd(), PollFlags::POLLIN)], 200u16);
        for _ in 0..BACKLOG {
            let Some(item) = reader.next() else { break };
            let Some((record, frame)) = item.split_at_checked(size_of::<Record>()) else {
                continue;
            };
            let record: Record = bytemuck::pod_read_unaligned(record);
            if let Some(listener) =
                lock(&observer.listeners).values().find(|it| it.tap.serial == record.serial)
            {
                let is_lost = listener.packets.try_send((record, frame.to_vec())).is_err();
                listener.overflowed.fetch_add(is_lost.into(), SeqCst);
            }
        }
    }
}
