//! Keeps the TC program that turns metadata into the skb mark on the interfaces that need it.
//!
//! Each has a pin named by its device index: a link where the kernel has tcx (from 6.6), and
//! otherwise the program, as a record that a filter was added over netlink.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use aya::programs::links::FdLink;
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use xdpd_abi::settings::Settings;

use super::loader::{Loader, refusal};
use super::pins;
use crate::host::{Device, Host, Prober, filters};
use crate::sys::bpf::{self, DeviceLink};
use xdpd_policy::error::{Context, Result, error};

const PROGRAM: &str = "xdpd_mark";

enum Hook {
    Link(DeviceLink),
    Filter,
}

pub struct Marks {
    dir: PathBuf,
    /// By device index, where this daemon's own program is. An earlier one's is replaced.
    hooks: BTreeMap<u32, Hook>,
    prober: Prober,
}

impl Marks {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, hooks: BTreeMap::new(), prober: Prober::default() }
    }

    /// Someone may have detached a link, or deleted a qdisc. A query that fails proves nothing.
    pub fn is_missing_on_any(&mut self, devices: &BTreeSet<u32>) -> bool {
        self.hooks.retain(|&device, hook| match hook {
            Hook::Link(link) => link.device_index().is_ok_and(|index| index == device),
            Hook::Filter => !matches!(find_filter(&mut self.prober, device), Ok(None)),
        });
        devices.iter().any(|device| !self.hooks.contains_key(device))
    }

    /// `is_new` says that the device may not be the one that had this index before.
    pub fn add(&mut self, loader: &Loader, device: &Device, is_new: bool) -> Result<()> {
        if self.hooks.contains_key(&device.index) && !is_new {
            return Ok(());
        }
        self.hooks.remove(&device.index);
        let doing = format!("cannot attach the program that sets marks to {}", device.name);
        let mut object = loader.object(&Settings::default(), &[], &[])?;
        let program =
            object.program_mut(PROGRAM).ok_or(error!(Failed, "the object lacks {PROGRAM}"))?;
        let program: &mut SchedClassifier = program.try_into().context(&doing)?;
        program.load().map_err(refusal)?;
        pins::make_dir(&self.dir)?;
        let hook = self.attach(program, device, &doing)?;
        self.hooks.insert(device.index, hook);
        Ok(())
    }

    /// Takes the place of a program that is there in one step, so that no packet misses its mark.
    fn attach(
        &mut self,
        program: &mut SchedClassifier,
        device: &Device,
        doing: &str,
    ) -> Result<Hook> {
        let (name, pin) = (&device.name, self.dir.join(device.index.to_string()));
        // The kernel refuses this for a pin that is no link, and for a link without its device.
        if let Ok(link) = bpf::open_pin(&pin).map(DeviceLink)
            && link.replace(program.fd().context(doing)?).is_ok()
            && link.device_index().is_ok_and(|index| index == device.index)
        {
            return Ok(Hook::Link(link));
        }
        pins::remove(&pin)?;
        let id = if let Some((priority, handle)) = find_filter(&mut self.prober, device.index)? {
            let old = SchedClassifierLink::attached(
                name,
                TcAttachType::Ingress,
                priority,
                handle.into(),
                None,
            );
            program.attach_to_link(old.context(doing)?)
        } else if let Ok(id) = program.attach_with_options(
            name,
            TcAttachType::Ingress,
            TcAttachOptions::TcxOrder(LinkOrder::first()),
        ) {
            let link = FdLink::try_from(program.take_link(id).context(doing)?).context(doing)?;
            link.pin(&pin).context(doing)?;
            return bpf::open_pin(&pin).map(|fd| Hook::Link(DeviceLink(fd))).context(doing);
        } else {
            // This fails if there is a qdisc already, which is as good. Any other cause shows below.
            let _ = tc::qdisc_add_clsact(name);
            let first = TcAttachOptions::Netlink(NlOptions { priority: 1, ..NlOptions::default() });
            program.attach_with_options(name, TcAttachType::Ingress, first)
        };
        let filter = program.take_link(id.context(doing)?).context(doing)?;
        program.pin(pin).context(doing)?;
        // Dropping it would remove the filter, which has to outlive the daemon.
        std::mem::forget(filter);
        Ok(Hook::Filter)
    }

    pub fn remove_others(&mut self, wanted: &BTreeSet<u32>, host: &Host) -> Result<()> {
        self.hooks.retain(|index, _| wanted.contains(index));
        for pin in pins::list(&self.dir)? {
            let index = pins::file_name(&pin).parse().unwrap_or(0);
            if wanted.contains(&index) {
                continue;
            }
            if let Some(device) = host.by_index(index) {
                // With tcx there is no such filter.
                let _ = tc::qdisc_detach_program(&device.name, TcAttachType::Ingress, PROGRAM);
            }
            pins::remove(&pin)?;
        }
        Ok(())
    }
}

fn find_filter(prober: &mut Prober, device: u32) -> Result<Option<(u16, u32)>> {
    prober.ask(move || filters::find(device, PROGRAM).context("cannot list the TC filters"))
}
