//! Hands the packets that the program copies out to the captures that asked for them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use aya::maps::{MapData, RingBuf};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use nix::poll::{PollFd, PollFlags, poll};
use xdpd_abi::observe::{Record, TAPS, Tap};

use crate::error::{Context, Result, error};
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

/// Exists only while something is being captured.
pub struct Taps {
    control: MappedArray,
    ring: OwnedFd,
    /// By position in the control map.
    listeners: Mutex<BTreeMap<usize, Listener>>,
}

/// One capture. Dropping it stops the copying at once.
pub struct OpenTap {
    taps: Arc<Taps>,
    position: usize,
    overflowed: Arc<AtomicU64>,
    pub packets: Receiver<Copied>,
}

impl Taps {
    pub fn new() -> Result<Arc<Self>> {
        let doing = "cannot set up a capture";
        let control = MappedArray::create("xdpd_taps", size_of::<Tap>() as u32, TAPS as u32)
            .context(doing)?;
        let shape = MapShape {
            kind: BPF_MAP_TYPE_RINGBUF as u32,
            value_size: 0,
            entries: RING_BYTES,
            flags: 0,
        };
        let ring = create_map("xdpd_records", shape, None).context(doing)?;
        let data = MapData::from_fd(ring.try_clone().context(doing)?).context(doing)?;
        let reader = RingBuf::try_from(aya::maps::Map::RingBuf(data)).context(doing)?;
        let taps = Arc::new(Self { control, ring, listeners: Mutex::default() });
        let weak = Arc::downgrade(&taps);
        std::thread::Builder::new()
            .name("capture".into())
            .spawn(move || deal(reader, &weak))
            .context(doing)?;
        Ok(taps)
    }

    fn listeners(&self) -> MutexGuard<'_, BTreeMap<usize, Listener>> {
        self.listeners.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn maps(&self) -> [(&'static str, BorrowedFd<'_>); 2] {
        [("TAPS", self.control.as_fd()), ("RECORDS", self.ring.as_fd())]
    }

    /// Whether any capture wants packets of the interface with this slot.
    pub fn watch(&self, slot: u32) -> bool {
        self.listeners().values().any(|it| it.tap.interface == 0 || it.tap.interface == slot)
    }

    pub fn open(self: &Arc<Self>, tap: Tap) -> Result<OpenTap> {
        let mut listeners = self.listeners();
        let position = (0..TAPS).find(|position| !listeners.contains_key(position));
        let position = position
            .ok_or_else(|| error!(Exhausted, "{TAPS} captures are running, which is the limit"))?;
        let ((sender, packets), overflowed) =
            (mpsc::sync_channel(BACKLOG), Arc::<AtomicU64>::default());
        listeners
            .insert(position, Listener { tap, packets: sender, overflowed: overflowed.clone() });
        // The first word switches the tap on, so it goes last.
        let words: [u32; TAP_WORDS] = bytemuck::cast(tap);
        let place = &self.control[position * TAP_WORDS..][..TAP_WORDS];
        place.iter().zip(words).rev().for_each(|(word, value)| word.store(value, SeqCst));
        Ok(OpenTap { taps: self.clone(), position, overflowed, packets })
    }
}

impl OpenTap {
    fn word(&self, offset: usize) -> &std::sync::atomic::AtomicU32 {
        &self.taps.control[self.position * TAP_WORDS + offset / 4]
    }

    /// Packets that were chosen but lost, in the ring or on the way from it.
    pub fn skipped(&self) -> u64 {
        let at = (self.position * size_of::<Tap>() + std::mem::offset_of!(Tap, skipped)) / 8;
        self.taps.control.long_words()[at].load(SeqCst) + self.overflowed.load(SeqCst)
    }

    pub fn set_sample(&self, sample: u32) {
        self.word(std::mem::offset_of!(Tap, sample)).store(sample, SeqCst);
    }
}

impl Drop for OpenTap {
    fn drop(&mut self) {
        self.word(std::mem::offset_of!(Tap, outcomes)).store(0, SeqCst);
        self.taps.listeners().remove(&self.position);
    }
}

fn deal(mut ring: RingBuf<MapData>, taps: &Weak<Taps>) {
    while let Some(taps) = taps.upgrade() {
        let _ = poll(&mut [PollFd::new(taps.ring.as_fd(), PollFlags::POLLIN)], 200u16);
        for _ in 0..BACKLOG {
            let Some(item) = ring.next() else { break };
            let Some((record, frame)) = item.split_at_checked(size_of::<Record>()) else {
                continue;
            };
            let record: Record = bytemuck::pod_read_unaligned(record);
            if let Some(listener) =
                taps.listeners().values().find(|it| it.tap.serial == record.serial)
            {
                let is_lost = listener.packets.try_send((record, frame.to_vec())).is_err();
                listener.overflowed.fetch_add(is_lost.into(), SeqCst);
            }
        }
    }
}
