//! The pinned link that holds a program on each interface.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use nix::errno::Errno;
use xdpd_policy::error::{Context, Error, Result, error};
use xdpd_policy::{DeviceName, Policy};

use super::binding::Stages;
use super::dispatch::Entry;
use super::marks;
use super::pins::{self, PinDir};
use crate::host::{Device, Host};
use crate::sys::bpf::{self, XdpLink};

pub struct Link {
    link: XdpLink,
    pin: PathBuf,
    pub generic: bool,
    pub program_id: u32,
    /// Absent while the link has a program of another layout, from an earlier release.
    pub entry: Option<Entry>,
    pub role: Role,
    /// The counters that the tracepoints have been told to use for it.
    pub counter_slot: Option<u32>,
    /// Why a driver would not run it natively.
    pub fallback: Option<String>,
}

/// What a link's program goes on to.
#[derive(Clone)]
pub enum Role {
    /// Whatever an earlier daemon left there.
    Inherited,
    /// Nothing: it only lets a driver transmit.
    PassThrough,
    Filter(Arc<Stages>),
}

/// The links that are pinned in `dir`, whether or not their devices are still there.
pub fn adopt(
    dir: &Path,
    host: &Host,
    mut entries: HashMap<u32, Entry>,
) -> Result<BTreeMap<DeviceName, Link>> {
    let mut links = BTreeMap::new();
    for pin in pins::list(dir)? {
        let Some(name) = pins::device_of(&pin) else { continue };
        let doing = format!("cannot adopt the link {}", pin.display());
        let link = XdpLink(bpf::open_pin(&pin).context(&doing)?);
        let program_id = link.program_id().context(&doing)?;
        let generic =
            host.devices.values().any(|it| it.program == Some(program_id) && it.program_is_generic);
        let (entry, role) = (entries.remove(&program_id), Role::Inherited);
        let link = Link {
            link,
            pin,
            generic,
            program_id,
            entry,
            role,
            counter_slot: None,
            fallback: None,
        };
        links.insert(name, link);
    }
    Ok(links)
}

/// The indexes of the devices that an earlier daemon left attached.
pub fn pinned_devices(pins: &PinDir) -> Result<BTreeSet<u32>> {
    let links = adopt(&pins.links(), &Host::default(), HashMap::new())?;
    let indexes = links.values().map(Link::device_index).filter(|it| !matches!(it, Ok(0)));
    indexes.collect::<io::Result<_>>().context("cannot read a pinned link")
}

/// Detaches everything and removes the pins. Returns the interfaces that had a link.
pub fn clean_up(dir: &Path, host: &Host) -> Result<Vec<DeviceName>> {
    let pins = PinDir::open(dir)?;
    let links = adopt(&pins.links(), host, HashMap::new())?;
    marks::remove_others(&pins.marks(), &BTreeSet::new(), host)?;
    links.values().try_for_each(Link::remove)?;
    pins.remove_all()?;
    Ok(links.into_keys().collect())
}

/// Keeps the link of a device that the policy now calls by another name. A new one would leave a gap.
pub fn follow_names(
    links: &mut BTreeMap<DeviceName, Link>,
    policy: &Policy,
    host: &Host,
) -> Result<()> {
    for name in policy.interfaces.keys() {
        let is_free = |old: &DeviceName| {
            !policy.interfaces.contains_key(old) || !host.is_same_device(old, name)
        };
        if links.contains_key(name) {
            continue;
        }
        let found = links.iter_mut().find(|(old, it)| it.holds(host.device(name)) && is_free(old));
        let Some((old, link)) = found else { continue };
        let (old, pin) = (old.clone(), link.pin.with_file_name(pins::pin_name(name)));
        fs::rename(&link.pin, &pin).context(format_args!("cannot rename the link of {old}"))?;
        link.pin = pin;
        let link = links.remove(&old);
        links.extend(link.map(|link| (name.clone(), link)));
    }
    Ok(())
}

impl Link {
    pub fn create(pin: PathBuf, device: &Device, generic: bool, entry: Entry) -> io::Result<Self> {
        let link = XdpLink::create(&*entry.fd, device.index, generic)?;
        bpf::pin(&link.0, &pin)?;
        let (program_id, entry, role) = (entry.id, Some(entry), Role::PassThrough);
        Ok(Self { link, pin, generic, program_id, entry, role, counter_slot: None, fallback: None })
    }

    /// Zero once the device is gone.
    pub fn device_index(&self) -> io::Result<u32> {
        self.link.device_index()
    }

    /// False once the device of its name is gone, renamed, moved away or made anew.
    pub fn holds(&self, device: Option<&Device>) -> bool {
        device.is_some_and(|device| device.program == Some(self.program_id))
    }

    pub fn runs_other_than(&self, stages: &Arc<Stages>) -> bool {
        matches!(&self.role, Role::Filter(own) if !Arc::ptr_eq(own, stages))
    }

    pub fn is_pass_through(&self) -> bool {
        matches!(self.role, Role::PassThrough)
    }

    /// Only an upgrade does this: some drivers drop the link whenever its program is replaced.
    pub fn replace(&mut self, entry: Entry) -> io::Result<()> {
        self.link.replace(&*entry.fd)?;
        (self.program_id, self.entry) = (entry.id, Some(entry));
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        self.link.detach().context(format_args!("cannot detach {}", self.pin.display()))?;
        pins::remove(&self.pin)
    }
}

/// Whether generic mode could do better after this error in native mode.
pub fn is_up_to_the_driver(cause: &io::Error) -> bool {
    !matches!(errno(cause), Errno::EBUSY | Errno::EEXIST | Errno::ENODEV | Errno::EPERM)
}

/// The kernel gives only a number for a link, so this supplies the likely cause.
pub fn explain(device: &Device, generic: bool, cause: &io::Error) -> Error {
    let (name, mtu) = (&device.name, device.mtu);
    let likely = match errno(cause) {
        Errno::EBUSY | Errno::EEXIST => {
            "it, its bond or one of its members has an XDP program already; remove that one".into()
        }
        _ if generic => String::new(),
        Errno::ERANGE => format!("its MTU of {mtu}, or its peer's, is too large; lower it"),
        Errno::EOPNOTSUPP | Errno::EINVAL if mtu > 1500 => {
            format!(
                "its driver has no XDP, or none at MTU {mtu}; lower the MTU, or use generic mode"
            )
        }
        Errno::EOPNOTSUPP => "its driver has no XDP as it is set up; use generic mode".into(),
        Errno::ENOSPC | Errno::ENOMEM | Errno::EINVAL => {
            format!("it may lack the queues that XDP needs; see `ethtool -l {name}`")
        }
        _ => String::new(),
    };
    let mode = if generic { "generic" } else { "native" };
    let separator = if likely.is_empty() { "" } else { ": " };
    error!(Refused, "cannot attach to {name} in {mode} mode ({cause}){separator}{likely}")
}

fn errno(cause: &io::Error) -> Errno {
    Errno::from_raw(cause.raw_os_error().unwrap_or(0))
}
