//! The fixed program on each link, and the array through which it calls the policy's programs.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use xdpd_abi::context::{Arrival, LINKS, OBSERVER_SLOT, PROGRAM_SLOTS};
use xdpd_abi::maps::{CONTEXTS, PROGRAMS};
use xdpd_abi::settings::{ContextSettings, EntrySettings, Settings};
use xdpd_policy::error::{Context, Result, error};

use super::loader::{Loader, Program, load_xdp};
use crate::maps::bindings::Bindings;
use crate::maps::create;
use crate::maps::pins::{self, PinDir};
use crate::resources::lease::{Lease, Leases};
use crate::sys::bpf::{self, Map};
use crate::sys::mapped::MappedArray;

const ENTRY_PIN: &str = "link-";
/// Ends the pin's name of the program that a link had before its latest replacement.
const PREVIOUS: &str = "-previous";

/// A link's program. Its lease is the link's number, and so its slot in the array.
#[derive(Clone)]
pub struct Entry {
    pub fd: Arc<OwnedFd>,
    pub id: u32,
    pub lease: Lease,
}

/// A program that tail calls lead to, and its slot in the array.
pub struct Stage {
    pub program: Program,
    pub slot: Lease,
}

pub struct Dispatch {
    dir: PathBuf,
    /// The kernel empties it once it is neither open nor pinned.
    programs: Map<u32>,
    /// Mapped, for the sampler's pace.
    pub contexts: Arc<MappedArray<AtomicU32>>,
    cpu_mask: u32,
    leases: Leases,
}

/// What an earlier daemon left. Packets go through it until the first swap.
pub struct Inherited {
    /// By program id.
    pub entries: HashMap<u32, Entry>,
    pub slots: Vec<Lease>,
}

impl Dispatch {
    pub fn open(pins: &PinDir) -> Result<(Self, Inherited)> {
        let rooms = create::cpu_count()?.next_power_of_two();
        let contexts = CONTEXTS.with_value_size(rooms * CONTEXTS.value_size);
        let dispatch = Self {
            dir: pins.entry(),
            programs: pins.open_map(PROGRAMS)?,
            contexts: Arc::new(pins.open_mapped(contexts)?),
            cpu_mask: rooms - 1,
            leases: Leases::default(),
        };
        let pins = pins::list(&dispatch.dir)?;
        let inherited = dispatch.inherit(&pins).context("cannot adopt the pinned programs")?;
        Ok((dispatch, inherited))
    }

    fn inherit(&self, pins: &[PathBuf]) -> io::Result<Inherited> {
        // Nobody reads the ring of a capture that was running.
        self.clear(OBSERVER_SLOT)?;
        let (mut entries, mut links) = (HashMap::new(), HashMap::new());
        for pin in pins {
            let name = pins::file_name(pin);
            let number = name.trim_end_matches(PREVIOUS).strip_prefix(ENTRY_PIN);
            let number = number.and_then(|digits| digits.parse::<u32>().ok());
            let Some(number) = number.filter(|&number| number < LINKS) else { continue };
            let lease = links.entry(number).or_insert_with(|| self.leases.take(number..number + 1));
            if let Some(lease) = lease.clone() {
                let fd = Arc::new(bpf::open_pin(pin)?);
                let (id, ..) = bpf::run_time(&*fd)?;
                entries.insert(id, Entry { fd, id, lease });
            }
        }
        let mut slots: Vec<Lease> = links.into_values().flatten().collect();
        for slot in 0..PROGRAM_SLOTS {
            if self.program_at(slot)?.is_some() {
                slots.extend(self.leases.take(slot..slot + 1));
            }
        }
        Ok(Inherited { entries, slots })
    }

    pub fn bind(&self, bindings: &mut Bindings) {
        bindings.bind(PROGRAMS, &self.programs);
    }

    /// What every program on a packet's way needs.
    pub fn settings(&self) -> Settings {
        let (map, cpu_mask) = (self.contexts.as_fd().as_raw_fd() as u32, self.cpu_mask);
        Settings { contexts: ContextSettings { map, cpu_mask }, ..Settings::default() }
    }

    pub fn lease_link(&self) -> Result<Lease> {
        self.leases.take(0..LINKS).ok_or_else(|| error!(Exhausted, "every link number is in use"))
    }

    pub fn lease_stage(&self) -> Result<Lease> {
        let lease = self.leases.take(OBSERVER_SLOT + 1..PROGRAM_SLOTS);
        lease.ok_or_else(|| error!(Exhausted, "every program slot is in use"))
    }

    /// It is pinned, so that a later daemon knows the link's number, and can read its cost.
    pub fn load_entry(&self, loader: &Loader, lease: &Lease, generic: bool) -> Result<Entry> {
        let link = lease.number();
        let entry = EntrySettings { link, arrival: Arrival::new(link, generic).0 };
        let mut maps = Bindings::default();
        self.bind(&mut maps);
        let mut object = loader.object(&Settings { entry, ..self.settings() }, &maps)?;
        let program = load_xdp(&mut object, "xdpd")?;
        pins::remove(&self.entry_pin(lease))?;
        let fd = bpf::pin(&*program.fd, &self.entry_pin(lease))
            .and_then(|()| program.fd.as_fd().try_clone_to_owned())
            .context("cannot pin the link's program")?;
        Ok(Entry { fd: Arc::new(fd), id: program.id, lease: lease.clone() })
    }

    /// A copy of a native link's program. The present one stays pinned too, so that the next daemon
    /// can adopt the link even if this one is killed before it has made the swap.
    pub fn load_replacement(&self, loader: &Loader, present: &Entry) -> Result<Entry> {
        let previous = self.previous_pin(&present.lease);
        pins::remove(&previous)?;
        bpf::pin(&*present.fd, &previous).context("cannot pin the link's program")?;
        self.load_entry(loader, &present.lease, false)
    }

    fn entry_pin(&self, lease: &Lease) -> PathBuf {
        self.dir.join(format!("{ENTRY_PIN}{}", lease.number()))
    }

    fn previous_pin(&self, lease: &Lease) -> PathBuf {
        self.dir.join(format!("{ENTRY_PIN}{}{PREVIOUS}", lease.number()))
    }

    fn unpin_entry(&self, lease: &Lease) -> Result<()> {
        pins::remove(&self.previous_pin(lease))?;
        pins::remove(&self.entry_pin(lease))
    }

    /// Its id.
    pub fn program_at(&self, slot: u32) -> io::Result<Option<u32>> {
        self.programs.get(slot)
    }

    /// Each packet finds the old program or the new.
    pub fn point(&self, slot: u32, program: impl AsFd) -> io::Result<()> {
        self.programs.set(slot, &[program.as_fd().as_raw_fd() as u32])
    }

    /// The kernel may wait for a grace period in this.
    pub fn clear(&self, slot: u32) -> io::Result<()> {
        self.programs.remove(slot)
    }

    /// Takes the slots that nobody holds any more, and returns the slow work of emptying them.
    pub fn sweep(self: &Arc<Self>) -> Option<impl FnOnce() + Send + use<>> {
        let (this, abandoned) = (self.clone(), self.leases.take_abandoned());
        abandoned.iter().for_each(|lease| drop(self.unpin_entry(lease)));
        (!abandoned.is_empty()).then_some(move || {
            for lease in abandoned {
                if this.clear(lease.number()).is_ok() {
                    this.leases.free(lease);
                }
            }
        })
    }
}
