//! Hands the packets that `xdpd_observe` copies to the captures that asked for them. A tap is one
//! capture's entry in the control map.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use parking_lot::Mutex;
use xdpd_abi::context::OBSERVER_SLOT;
use xdpd_abi::maps;
use xdpd_abi::observe::{Record, TAPS, Tap};
use xdpd_policy::error::{Context, Result, error};

use super::filters::{Filter, load_observer};
use crate::load::kernel::Kernel;
use crate::maps::create;
use crate::maps::ring;
use crate::sys::mapped::MappedArray;

const DOING: &str = "cannot set up a capture";
const BACKLOG: usize = 4096;
const TAP_WORDS: usize = size_of::<Tap>() / 8;

pub type Copied = (Record, Vec<u8>);

struct Listener {
    tap: Tap,
    filter: Option<Filter>,
    packets: SyncSender<Copied>,
    overflowed: Arc<AtomicU64>,
}

pub struct Observer {
    kernel: Arc<Kernel>,
    /// Held during the slow load or removal of the program. The engine locks only `listeners`.
    ring: Mutex<Option<Arc<Ring>>>,
    /// The running captures, by their position in the control map.
    listeners: Mutex<BTreeMap<usize, Listener>>,
    last_serial: AtomicU32,
}

/// The maps of `xdpd_observe`. The maps and the program exist only while a capture is running.
struct Ring {
    control: MappedArray<AtomicU64>,
    records: OwnedFd,
    /// Whether the loaded program has any filter, even one from a capture that has ended.
    has_filters: AtomicBool,
}

/// One capture. Dropping it stops the copying at once.
pub struct OpenTap {
    observer: Arc<Observer>,
    ring: Arc<Ring>,
    position: usize,
    overflowed: Arc<AtomicU64>,
    pub packets: Receiver<Copied>,
}

impl Observer {
    pub(crate) fn new(kernel: Arc<Kernel>) -> Self {
        let (ring, listeners, last_serial) = Default::default();
        Self { kernel, ring, listeners, last_serial }
    }

    /// Whether any capture wants packets of the interface with this slot.
    pub(crate) fn watches(&self, slot: u32) -> bool {
        self.listeners.lock().values().any(|listener| [0, slot].contains(&listener.tap.interface))
    }

    /// Starts a capture, which is slow if it loads a program. Packets arrive after the next
    /// `Dataplane::refresh_selectors`.
    pub fn open(self: &Arc<Self>, tap: Tap, filter: Option<Filter>) -> Result<OpenTap> {
        let mut running = self.ring.lock();
        let position = (0..TAPS).find(|position| !self.listeners.lock().contains_key(position));
        let position = position
            .ok_or_else(|| error!(Exhausted, "{TAPS} captures are running, which is the limit"))?;
        let ring = running.clone().map_or_else(|| self.start(), Ok)?;
        if running.is_none() || filter.is_some() || ring.has_filters.load(SeqCst) {
            let mut filters =
                std::array::from_fn(|at| self.listeners.lock().get(&at)?.filter.clone());
            filters[position] = filter.clone();
            self.load(&ring, filters)?;
        }
        *running = Some(ring.clone());
        let tap = Tap { serial: self.last_serial.fetch_add(1, SeqCst), ..tap };
        let (sender, packets) = mpsc::sync_channel(BACKLOG);
        let overflowed = Arc::<AtomicU64>::default();
        let listener = Listener { tap, filter, packets: sender, overflowed: overflowed.clone() };
        self.listeners.lock().insert(position, listener);
        // Write the words in reverse order, because the first one turns the tap on.
        let words: [u64; TAP_WORDS] = bytemuck::cast(tap);
        let place = &ring.control[position * TAP_WORDS..][..TAP_WORDS];
        place.iter().zip(words).rev().for_each(|(word, value)| word.store(value, SeqCst));
        Ok(OpenTap { observer: self.clone(), ring, position, overflowed, packets })
    }

    fn start(self: &Arc<Self>) -> Result<Arc<Ring>> {
        let control = create::mapped(maps::TAPS).context(DOING)?;
        let records = create::unpinned(maps::RECORDS).context(DOING)?;
        let reader = ring::reader(&records)?;
        let ring = Arc::new(Ring { control, records, has_filters: false.into() });
        let (observer, weak) = (self.clone(), Arc::downgrade(&ring));
        let distribute = move || distribute_packets(reader, &weak, &observer);
        std::thread::Builder::new().name("capture".into()).spawn(distribute).context(DOING)?;
        Ok(ring)
    }

    fn load(&self, ring: &Ring, filters: [Option<Filter>; TAPS]) -> Result<()> {
        let has_filters = filters.iter().any(Option::is_some);
        let program = load_observer(&self.kernel, filters, |bindings| {
            bindings.bind(maps::TAPS, &ring.control);
            bindings.bind(maps::RECORDS, &ring.records);
        })?;
        self.kernel.dispatch.point(OBSERVER_SLOT, program.fd).context(DOING)?;
        ring.has_filters.store(has_filters, SeqCst);
        Ok(())
    }
}

impl OpenTap {
    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.ring.control[self.position * TAP_WORDS + offset / 8]
    }

    /// The packets that matched but were lost, because the ring or this capture's channel was full.
    pub fn skipped(&self) -> u64 {
        self.word(offset_of!(Tap, skipped)).load(SeqCst) + self.overflowed.load(SeqCst)
    }

    /// Sets which `continue` rule the capture follows. The rule's bit changes when the rules do.
    pub fn set_continued(&self, bit: u64) {
        self.word(offset_of!(Tap, continued)).store(bit, SeqCst);
    }
}

impl Drop for OpenTap {
    fn drop(&mut self) {
        self.word(offset_of!(Tap, outcomes)).store(0, SeqCst);
        let (observer, mut running) = (&self.observer, self.observer.ring.lock());
        observer.listeners.lock().remove(&self.position);
        let was_the_last = observer.listeners.lock().is_empty();
        if was_the_last && observer.kernel.dispatch.clear(OBSERVER_SLOT).is_ok() {
            *running = None;
        }
    }
}

fn distribute_packets(mut reader: RingBuf<MapData>, ring: &Weak<Ring>, observer: &Observer) {
    while let Some(ring) = ring.upgrade() {
        ring::wait(&ring.records, Duration::from_millis(200));
        for _ in 0..BACKLOG {
            let Some(item) = reader.next() else { break };
            let Some((record, frame)) = item.split_at_checked(size_of::<Record>()) else {
                continue;
            };
            let record: Record = bytemuck::pod_read_unaligned(record);
            let listeners = observer.listeners.lock();
            if let Some(listener) = listeners.values().find(|one| one.tap.serial == record.serial) {
                let is_lost = listener.packets.try_send((record, frame.to_vec())).is_err();
                listener.overflowed.fetch_add(is_lost.into(), SeqCst);
            }
        }
    }
}
