//! The third-party XDP programs that the `program:NAME` action hands packets to.
//!
//! A program is stored in the program array before any rule refers to its slot, and stays while any
//! rule does. So the tail call cannot fail for a packet that was counted as handed over.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_XDP;
use xdpd_policy::error::{Result, bail, shell_word};
use xdpd_policy::{Name, Policy};

use super::callee_kind::explain_mismatch;
use super::kernel::Kernel;
use crate::resources::lease::Lease;
use crate::sys::bpf;

/// What was found at a program's pin.
#[derive(Clone, PartialEq)]
enum Pinned {
    Nothing,
    Program(u32),
    Unusable(String),
}

#[derive(Clone)]
struct Callee {
    pinned: Pinned,
    /// Its slot in the program array, or why it cannot be called and its packets go to the kernel.
    slot: Result<Lease, String>,
}

#[derive(Clone, Default)]
pub struct Callees(BTreeMap<Name, Callee>);

impl Callees {
    /// Opens each program that the policy names. One found unchanged in `known` keeps its slot.
    pub fn of(policy: &Policy, kernel: &Kernel, known: [Option<&Self>; 2]) -> Result<Self> {
        let mut all = BTreeMap::new();
        for name in policy.programs() {
            let pin = kernel.pin_of_program(name);
            let (pinned, program) = open_program(&pin);
            let mut earlier = known.iter().flatten().filter_map(|callees| callees.0.get(name));
            let slot = match (earlier.find(|old| old.pinned == pinned), &pinned, program) {
                (Some(same), ..) => same.slot.clone(),
                (None, _, Some(program)) => link(kernel, &program)?,
                (None, Pinned::Unusable(cause), None) => Err(cause.clone()),
                (None, _, None) => Err(format!("nothing is pinned at {}", pin.display())),
            };
            all.insert(name.clone(), Callee { pinned, slot });
        }
        Ok(Self(all))
    }

    /// Refuses a newly named program that is pinned but unusable. A missing pin is no error.
    pub fn check_new(&self, before: Option<&Self>) -> Result<()> {
        for (name, callee) in &self.0 {
            let is_new = before.is_none_or(|before| !before.0.contains_key(name));
            if let (Err(cause), true) = (&callee.slot, is_new && callee.pinned != Pinned::Nothing) {
                bail!(Refused, "program {name}: {cause}");
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn have_changed(&self, kernel: &Kernel) -> bool {
        let pinned_now = |name| open_program(&kernel.pin_of_program(name)).0;
        self.0.iter().any(|(name, callee)| pinned_now(name) != callee.pinned)
    }

    pub fn slots(&self) -> BTreeMap<Name, u32> {
        let slots = self.0.iter().map(|(name, callee)| (name.clone(), callee.slot.as_ref()));
        slots.filter_map(|(name, slot)| Some((name, slot.ok()?.number()))).collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = (Name, String)> {
        self.0.iter().filter_map(|(name, callee)| Some((name.clone(), callee.slot.clone().err()?)))
    }

    pub fn into_leases(self) -> impl Iterator<Item = Lease> {
        self.0.into_values().flat_map(|callee| callee.slot)
    }
}

/// Whether a usable program is pinned under this name. Leases no slot, so test runs can call it.
pub fn is_pinned(kernel: &Kernel, name: &Name) -> bool {
    open_program(&kernel.pin_of_program(name)).1.is_some()
}

fn open_program(pin: &Path) -> (Pinned, Option<OwnedFd>) {
    let shown = shell_word(&pin.to_string_lossy());
    let cause = match bpf::open_pin(pin).and_then(|fd| Ok((check_callable(&fd)?, fd))) {
        Ok((Ok(id), fd)) => return (Pinned::Program(id), Some(fd)),
        Ok((Err(cause), _)) => format!("{shown} {cause}"),
        Err(cause) if cause.kind() == ErrorKind::NotFound => return (Pinned::Nothing, None),
        Err(_) if pin.is_dir() => format!("{shown} is a folder; pin one program under that name"),
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            let folder = shell_word(&pin.parent().unwrap_or(pin).to_string_lossy());
            format!("xdpd may not open it; run `chown --reference={folder} {shown}`")
        }
        Err(cause) => format!("cannot open {shown}: {cause}"),
    };
    (Pinned::Unusable(cause), None)
}

/// Returns the program's id, or why xdpd cannot call this object.
fn check_callable(object: &OwnedFd) -> io::Result<Result<u32, &'static str>> {
    if fs::read_link(format!("/proc/self/fd/{}", object.as_raw_fd()))? != *"anon_inode:bpf-prog" {
        return Ok(Err("is a map or a link; pin the program itself"));
    }
    let info = bpf::program_info(object)?;
    Ok(match info {
        _ if info.type_ != BPF_PROG_TYPE_XDP as u32 => {
            Err("is not an XDP program; pin one that is")
        }
        _ if info.ifindex != 0 => Err("is bound to a device; load it without one"),
        _ if bytemuck::cast_slice::<_, u8>(&info.name).starts_with(b"xdpd") => {
            Err("is named as xdpd's own programs are, which would loop; pin another")
        }
        _ => Ok(info.id),
    })
}

fn link(kernel: &Kernel, program: &OwnedFd) -> Result<Result<Lease, String>> {
    let slot = kernel.dispatch.lease_stage()?;
    Ok(match kernel.dispatch.point(slot.number(), program.as_fd()) {
        Ok(()) => Ok(slot),
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => Err(explain_mismatch(program)),
        Err(cause) if cause.kind() == ErrorKind::ResourceBusy => {
            Err("another program extends it, as under libxdp's dispatcher; pin it alone".into())
        }
        Err(cause) => Err(format!("the kernel does not let xdpd call it: {cause}")),
    })
}
