//! Keeps a TC program on the interfaces that need it, without disturbing other TC programs.
//!
//! Each attachment has a pin, named after the device index. With tcx (from Linux 6.6), the link is
//! pinned. On older kernels the program is pinned, only to record that a netlink filter was added.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use aya::Ebpf;
use aya::programs::links::FdLink;
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use xdpd_policy::error::{Context, Result, bail, shell_word};

use crate::load::loader::classifier;
use crate::maps::pins::{self, PinDir};
use crate::sys::bpf::{self, DeviceLink};
use xdpd_host::{Device, Host, Prober, filters};

/// The filter priorities to try. One is unusable if it has a filter of another kind or protocol.
const PRIORITIES: std::ops::RangeInclusive<u16> = 1..=16;

enum Hook {
    Link(DeviceLink),
    Filter,
}

pub struct Hooks {
    site: Site,
    /// By device index. An earlier daemon's attachments are left out, so that they get replaced.
    hooks: BTreeMap<u32, Hook>,
    /// The object with the program loaded. It is kept while any interface needs the program.
    object: Option<Ebpf>,
    /// The feature flag that `object` was loaded with.
    learns_sources: bool,
}

/// Which TC program to attach, in which direction, and where to pin it.
struct Site {
    dir: PathBuf,
    program: &'static str,
    direction: TcAttachType,
    purpose: &'static str,
    prober: Prober,
}

impl Hooks {
    /// The ingress program that turns XDP metadata into the skb mark.
    pub fn for_marks(pins: &PinDir) -> Self {
        Self::new(pins.marks(), "xdpd_mark", TcAttachType::Ingress, "sets marks")
    }

    /// The egress program that records outgoing flows and SYN-ACKs.
    pub fn for_state(pins: &PinDir) -> Self {
        let purpose = "`state` and `syncookies` need";
        Self::new(pins.egress(), "xdpd_egress", TcAttachType::Egress, purpose)
    }

    fn new(
        dir: PathBuf,
        program: &'static str,
        direction: TcAttachType,
        purpose: &'static str,
    ) -> Self {
        let site = Site { dir, program, direction, purpose, prober: Prober::default() };
        Self { site, hooks: BTreeMap::new(), object: None, learns_sources: false }
    }

    /// If the flag changes, the next [`Self::add`] for each device replaces the program there.
    pub fn set_learns_sources(&mut self, learns_sources: bool) {
        if std::mem::replace(&mut self.learns_sources, learns_sources) != learns_sources {
            self.hooks.clear();
            self.object = None;
        }
    }

    /// Whether one of the devices lacks the program, as after someone has detached a link or
    /// deleted a qdisc. If the query for a filter fails, the filter is assumed to be there.
    pub fn is_missing_on_any(&mut self, devices: &BTreeSet<u32>) -> bool {
        self.hooks.retain(|&device, hook| match hook {
            Hook::Link(link) => link.device_index().is_ok_and(|index| index == device),
            Hook::Filter => !matches!(self.site.find_filter(device), Ok(None)),
        });
        devices.iter().any(|device| !self.hooks.contains_key(device))
    }

    /// Attaches the program, and returns false if it was there already. With `is_new` it always
    /// attaches, because a new device may have reused the index of a deleted one.
    pub fn add(
        &mut self,
        device: &Device,
        is_new: bool,
        load: impl FnOnce() -> Result<Ebpf>,
    ) -> Result<bool> {
        if self.hooks.contains_key(&device.index) && !is_new {
            return Ok(false);
        }
        self.hooks.remove(&device.index);
        let Site { program: name, purpose, .. } = self.site;
        let doing = format!("cannot attach the program that {purpose} to {}", device.name);
        let object = match &mut self.object {
            Some(object) => object,
            None => self.object.insert(load()?),
        };
        let program = classifier(object, name)?;
        pins::make_dir(&self.site.dir)?;
        self.hooks.insert(device.index, self.site.attach(program, device, &doing)?);
        Ok(true)
    }

    pub fn remove_others(&mut self, wanted: &BTreeSet<u32>, host: &Host) -> Result<()> {
        self.hooks.retain(|index, _| wanted.contains(index));
        self.object.take_if(|_| wanted.is_empty());
        for pin in pins::list(&self.site.dir)? {
            let index = pins::file_name(&pin).parse().unwrap_or(0);
            if wanted.contains(&index) {
                continue;
            }
            if let Some(device) = host.by_index(index) {
                // With tcx there is no filter, so this fails. Removing the pin detaches instead.
                let _ =
                    tc::qdisc_detach_program(&device.name, self.site.direction, self.site.program);
            }
            pins::remove(&pin)?;
        }
        Ok(())
    }
}

impl Site {
    /// Attaches the program. An earlier one is replaced atomically, so that no packet is missed.
    fn attach(
        &mut self,
        program: &mut SchedClassifier,
        device: &Device,
        doing: &str,
    ) -> Result<Hook> {
        let (name, pin) = (&device.name, self.dir.join(device.index.to_string()));
        // Try to update a pinned tcx link. That fails if no link is pinned or the device is gone.
        if let Ok(link) = bpf::open_pin(&pin).map(DeviceLink)
            && link.replace(program.fd().context(doing)?).is_ok()
            && link.device_index().is_ok_and(|index| index == device.index)
        {
            return Ok(Hook::Link(link));
        }
        pins::remove(&pin)?;
        let (direction, first) = (self.direction, TcAttachOptions::TcxOrder(LinkOrder::first()));
        let id = if let Some((priority, handle)) = self.find_filter(device.index)? {
            let old = SchedClassifierLink::attached(name, direction, priority, handle.into(), None);
            program.attach_to_link(old.context(doing)?)
        } else if let Ok(id) = program.attach_with_options(name, direction, first) {
            let link = FdLink::try_from(program.take_link(id).context(doing)?).context(doing)?;
            link.pin(&pin).context(doing)?;
            return bpf::open_pin(&pin).map(|fd| Hook::Link(DeviceLink(fd))).context(doing);
        } else {
            self.add_qdisc(device).map_err(|cause| cause.prefixed(doing))?;
            let mut attach = |priority| {
                let options = NlOptions { priority, ..NlOptions::default() };
                program.attach_with_options(name, direction, TcAttachOptions::Netlink(options))
            };
            let attached = PRIORITIES.into_iter().find_map(|priority| attach(priority).ok());
            attached.map_or_else(|| attach(*PRIORITIES.start()), Ok)
        };
        let filter = program.take_link(id.context(doing)?).context(doing)?;
        program.pin(pin).context(doing)?;
        // Dropping the handle would remove the filter, which has to outlive the daemon.
        std::mem::forget(filter);
        Ok(Hook::Filter)
    }

    fn is_egress(&self) -> bool {
        self.direction == TcAttachType::Egress
    }

    fn add_qdisc(&mut self, device: &Device) -> Result<()> {
        let index = device.index;
        let ask = move || filters::has_ingress_qdisc(index).context("cannot list the qdiscs");
        if self.is_egress() && self.prober.ask(ask)? {
            let name = shell_word(&device.name);
            bail!(
                Refused,
                "it has the qdisc ingress, where this kernel needs clsact; run `tc qdisc del dev \
                 {name} ingress && tc qdisc add dev {name} clsact`, and add its filters again"
            );
        }
        // Ignore errors: the qdisc may exist already, and any other error shows in the next step.
        let _ = tc::qdisc_add_clsact(&device.name);
        Ok(())
    }

    fn find_filter(&mut self, device: u32) -> Result<Option<(u16, u32)>> {
        let (is_egress, program) = (self.is_egress(), self.program);
        let find = move || filters::find(device, is_egress, program);
        self.prober.ask(move || find().context("cannot list the TC filters"))
    }
}
