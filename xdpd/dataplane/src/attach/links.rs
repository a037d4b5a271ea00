//! The pinned link that holds a program on each interface.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use nix::errno::Errno;
use xdpd_policy::error::{Context, Error, Result, error};
use xdpd_policy::{DeviceName, Policy};

use super::hooks::Hooks;
use crate::load::dispatch::Entry;
use crate::load::stages::Stages;
use crate::maps::pins::{self, PinDir};
use crate::sys::bpf::{self, DeviceLink};
use xdpd_host::obstacles::Obstacle;
use xdpd_host::{Device, Fallback, Host};

pub struct Link {
    pinned: PinnedLink,
    pub generic: bool,
    pub entry: Entry,
    pub role: Role,
    /// The counter slot that the tracepoint programs have been told to use for this link.
    pub counter_slot: Option<u32>,
    /// Why the link is in generic mode, if the device's settings do not explain that.
    pub fallback: Option<Fallback>,
    /// [`Host::resets`] at attach time. If that has changed, the driver may have lost the program.
    /// `None` if an earlier daemon created the link.
    pub resets: Option<u32>,
}

/// What a link's entry program calls.
#[derive(Clone)]
pub enum Role {
    /// The programs that an earlier daemon left.
    Inherited,
    /// Nothing. The link exists only because the driver needs a program in order to transmit.
    PassThrough,
    Filter(Arc<Stages>),
}

struct PinnedLink {
    link: DeviceLink,
    pin: PathBuf,
}

impl PinnedLink {
    /// Opens every link in `dir`, whether or not its device still exists.
    fn open_all(dir: &Path) -> Result<BTreeMap<DeviceName, Self>> {
        let mut links = BTreeMap::new();
        for pin in pins::list(dir)? {
            let Some(name) = pins::device_of(&pin) else { continue };
            let link =
                bpf::open_pin(&pin).context(format_args!("cannot open {}", pin.display()))?;
            links.insert(name, Self { link: DeviceLink(link), pin });
        }
        Ok(links)
    }

    fn remove(&self) -> Result<()> {
        self.link.detach().context(format_args!("cannot detach {}", self.pin.display()))?;
        pins::remove(&self.pin)
    }
}

/// Fails if links are pinned without this build's `entry-N` folder. Call it before making any pin.
pub fn check_layout(pins: &PinDir) -> Result<()> {
    match PinnedLink::open_all(&pins.links())?.keys().next() {
        Some(name) if !pins.entry().exists() => Err(cannot_take_over(pins, name)),
        _ => Ok(()),
    }
}

fn cannot_take_over(pins: &PinDir, name: &DeviceName) -> Error {
    error!(
        Refused,
        "cannot take over {name}: its program is not pinned in {}, so another version of xdpd has \
         attached it. That filter is still in force. Stop the service, run `xdpd --cleanup`, and \
         start the service again; the interfaces are unfiltered in between",
        pins.entry().display()
    )
}

/// Takes over the pinned links. `entries` are the pinned entry programs, by their ids.
pub fn adopt(
    pins: &PinDir,
    host: &Host,
    mut entries: HashMap<u32, Entry>,
) -> Result<BTreeMap<DeviceName, Link>> {
    let mut links = BTreeMap::new();
    for (name, pinned) in PinnedLink::open_all(&pins.links())? {
        let id =
            pinned.link.program_id().context(format_args!("cannot adopt the link of {name}"))?;
        let entry = entries.remove(&id).ok_or_else(|| cannot_take_over(pins, &name))?;
        let generic = (host.devices.values())
            .any(|device| device.program == Some(id) && device.program_is_generic);
        links.insert(name, Link::new(pinned, generic, entry, Role::Inherited));
    }
    Ok(links)
}

/// The indexes of the devices that an earlier daemon left attached.
pub fn pinned_devices(pins: &PinDir) -> Result<BTreeSet<u32>> {
    let links = PinnedLink::open_all(&pins.links())?;
    let indexes = links.values().map(|pinned| pinned.link.device_index());
    let present = indexes.filter(|index| !matches!(index, Ok(0)));
    present.collect::<io::Result<_>>().context("cannot read a pinned link")
}

/// Detaches everything and removes the pins of any version. Returns the interfaces that had a link.
pub fn clean_up(dir: &Path, host: &Host) -> Result<Vec<DeviceName>> {
    let pins = PinDir::open(dir)?;
    let links = PinnedLink::open_all(&pins.links())?;
    links.values().try_for_each(PinnedLink::remove)?;
    for mut hooks in [Hooks::for_marks(&pins), Hooks::for_state(&pins)] {
        hooks.remove_others(&BTreeSet::new(), host)?;
    }
    pins.remove_all()?;
    Ok(links.into_keys().collect())
}

/// Renames the link of a device that the policy now calls by another name. Attaching again would
/// leave the device unfiltered for a moment.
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
        let found =
            links.iter_mut().find(|(old, link)| link.holds(host.device(name)) && is_free(old));
        let Some((old, link)) = found else { continue };
        let (old, pin) = (old.clone(), link.pinned.pin.with_file_name(pins::pin_name(name)));
        fs::rename(&link.pinned.pin, &pin)
            .context(format_args!("cannot rename the link of {old}"))?;
        link.pinned.pin = pin;
        let link = links.remove(&old);
        links.extend(link.map(|link| (name.clone(), link)));
    }
    Ok(())
}

impl Link {
    pub fn create(pin: PathBuf, device: &Device, generic: bool, entry: Entry) -> io::Result<Self> {
        let link = DeviceLink::of_xdp(&*entry.fd, device.index, generic)?;
        bpf::pin(&link.0, &pin)?;
        Ok(Self::new(PinnedLink { link, pin }, generic, entry, Role::PassThrough))
    }

    fn new(pinned: PinnedLink, generic: bool, entry: Entry, role: Role) -> Self {
        Self { pinned, generic, entry, role, counter_slot: None, fallback: None, resets: None }
    }

    /// Zero once the device is gone.
    pub fn device_index(&self) -> io::Result<u32> {
        self.pinned.link.device_index()
    }

    /// Whether the device runs this link's program. It does not if it was deleted, renamed, moved
    /// to another namespace or recreated.
    pub fn holds(&self, device: Option<&Device>) -> bool {
        device.is_some_and(|device| device.program == Some(self.entry.id))
    }

    pub fn may_have_been_reset(&self, host: &Host, device: &Device) -> bool {
        !self.generic && host.resets(device).is_some_and(|now| Some(now) != self.resets)
    }

    pub fn runs_other_than(&self, stages: &Arc<Stages>) -> bool {
        matches!(&self.role, Role::Filter(own) if !Arc::ptr_eq(own, stages))
    }

    pub fn is_pass_through(&self) -> bool {
        matches!(self.role, Role::PassThrough)
    }

    /// Replaces the entry program. Policy changes never do this, since some drivers reset the NIC.
    pub fn replace(&mut self, entry: Entry) -> io::Result<()> {
        self.pinned.link.replace(&*entry.fd)?;
        self.entry = entry;
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        self.pinned.remove()
    }
}

/// Whether this error in native mode came from the driver, so that generic mode could still work.
pub fn is_driver_refusal(cause: &io::Error) -> bool {
    !matches!(errno(cause), Errno::EBUSY | Errno::EEXIST | Errno::ENODEV | Errno::EPERM)
}

pub fn explain(host: &Host, device: &Device, generic: bool, cause: &io::Error) -> Error {
    let obstacles = host.obstacles(device);
    let why = match errno(cause) {
        Errno::EBUSY | Errno::EEXIST => {
            "it, its bond or one of its members has an XDP program already; remove that one".into()
        }
        _ if generic || !is_driver_refusal(cause) => cause.to_string(),
        _ if obstacles.is_empty() => host.hidden_cause(device, cause),
        _ => Obstacle::list(&obstacles),
    };
    let mode = if generic { "generic" } else { "native" };
    error!(Refused, "cannot attach to {} in {mode} mode: {why}", device.name)
}

fn errno(cause: &io::Error) -> Errno {
    Errno::from_raw(cause.raw_os_error().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use xdpd_host::recorded::{device, host};

    #[test]
    fn a_refusal_names_every_cause_with_its_cure() {
        let ena = device("ena", |device| device.mtu = 9001);
        let refusal = explain(&host([ena.clone()]), &ena, false, &Errno::EINVAL.into());
        assert_eq!(
            refusal.message,
            "cannot attach to eth0 in native mode: eth0 uses 8 of 8 channels, and XDP needs half \
             (run `ethtool -L eth0 combined 4`); the MTU of eth0 is 9001, and ena does XDP up to 3498 \
             (run `ip link set eth0 mtu 3498`)"
        );
    }
}
