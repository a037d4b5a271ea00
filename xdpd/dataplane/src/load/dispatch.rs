//! Each link's permanent entry program, and the program array through which it calls the policy.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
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
/// The suffix under which a link's old entry program stays pinned when it is replaced.
const PREVIOUS: &str = "-previous";

/// A link's entry program. It calls the slot with the link's number, which `lease` holds.
#[derive(Clone)]
pub struct Entry {
    pub fd: Arc<OwnedFd>,
    pub id: u32,
    pub lease: Lease,
}

/// A program that is reached by a tail call, and its slot in the program array.
pub struct Stage {
    pub program: Program,
    pub slot: Lease,
}

pub struct Dispatch {
    dir: PathBuf,
    /// The program array. The kernel empties it once it is neither open nor pinned.
    programs: Map<u32>,
    /// The per-CPU packet contexts, memory-mapped so that the daemon can write the sampling rates.
    pub contexts: Arc<MappedArray<AtomicU32>>,
    cpu_mask: u32,
    leases: Leases,
}

/// The programs that an earlier daemon left running. Packets go through them until the first swap.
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
        // Stop any capture that the earlier daemon had running, since nobody reads its ring now.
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

    /// The settings that every XDP program needs to find its packet context.
    pub fn settings(&self) -> Settings {
        let contexts = ContextSettings { map: bpf::raw(&self.contexts), cpu_mask: self.cpu_mask };
        Settings { contexts, ..Settings::default() }
    }

    pub fn lease_link(&self) -> Result<Lease> {
        self.leases.take(0..LINKS).ok_or_else(|| error!(Exhausted, "every link number is in use"))
    }

    pub fn lease_stage(&self) -> Result<Lease> {
        let lease = self.leases.take(OBSERVER_SLOT + 1..PROGRAM_SLOTS);
        lease.ok_or_else(|| error!(Exhausted, "every program slot is in use"))
    }

    /// Loads and pins a link's entry program. The pin tells a later daemon the link's number, and
    /// lets it read the program's run time.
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

    /// Loads a fresh copy of a native link's entry program. The old one stays pinned too, so that
    /// the next daemon can adopt the link even if this one is killed before the link is updated.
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

    /// The id of the program in a slot.
    pub fn program_at(&self, slot: u32) -> io::Result<Option<u32>> {
        self.programs.get(slot)
    }

    /// Stores a program in a slot, atomically.
    pub fn point(&self, slot: u32, program: impl AsFd) -> io::Result<()> {
        self.programs.set(slot, &[bpf::raw(&program)])
    }

    /// Empties a slot. This may block for an RCU grace period.
    pub fn clear(&self, slot: u32) -> io::Result<()> {
        self.programs.remove(slot)
    }

    /// Returns a slow job that empties and frees the slots that nobody holds any more.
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
