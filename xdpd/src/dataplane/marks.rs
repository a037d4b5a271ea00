//! Keeps the TC program that turns metadata into the skb mark on the interfaces that need it.
//!
//! Each has a pin named by its device index: a link where the kernel has tcx (from 6.6), and
//! otherwise the program, as a record that a filter was added over netlink.

use std::collections::BTreeSet;
use std::path::Path;

use aya::programs::links::FdLink;
use aya::programs::tc::{self, NlOptions, TcAttachOptions};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use xdpd_abi::settings::Settings;

use super::loader::{Loader, refusal};
use super::pins;
use crate::host::{Device, Host};
use xdpd_policy::error::{Context, Result, error};

const PROGRAM: &str = "xdpd_mark";

/// `is_new` says that the device may not be the one that had this index before.
pub fn add(loader: &Loader, dir: &Path, device: &Device, is_new: bool) -> Result<()> {
    let (name, pin) = (&device.name, dir.join(device.index.to_string()));
    if pin.exists() && !is_new {
        return Ok(());
    }
    let doing = format!("cannot attach the program that sets marks to {name}");
    pins::make_dir(dir)?;
    remove(&pin, Some(device))?;
    let mut object = loader.object(&Settings::default(), &[], &[])?;
    let program =
        object.program_mut(PROGRAM).ok_or(error!(Failed, "the object lacks {PROGRAM}"))?;
    let program: &mut SchedClassifier = program.try_into().context(&doing)?;
    program.load().map_err(refusal)?;

    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    if let Ok(id) = program.attach_with_options(name, TcAttachType::Ingress, first) {
        let link = FdLink::try_from(program.take_link(id).context(&doing)?).context(&doing)?;
        return link.pin(pin).map(drop).context(&doing);
    }
    // This fails if there is a qdisc already, which is as good. Any other cause shows below.
    let _ = tc::qdisc_add_clsact(name);
    let first = TcAttachOptions::Netlink(NlOptions { priority: 1, ..NlOptions::default() });
    let id = program.attach_with_options(name, TcAttachType::Ingress, first).context(&doing)?;
    let filter = program.take_link(id).context(&doing)?;
    program.pin(pin).context(&doing)?;
    // Dropping it would remove the filter, which has to outlive the daemon.
    std::mem::forget(filter);
    Ok(())
}

pub fn remove_others(dir: &Path, wanted: &BTreeSet<u32>, host: &Host) -> Result<()> {
    for pin in pins::list(dir)? {
        let index = pin.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0);
        if !wanted.contains(&index) {
            remove(&pin, host.by_index(index))?;
        }
    }
    Ok(())
}

fn remove(pin: &Path, device: Option<&Device>) -> Result<()> {
    if let Some(device) = device {
        // With tcx there is no such filter.
        let _ = tc::qdisc_detach_program(&device.name, TcAttachType::Ingress, PROGRAM);
    }
    pins::remove(pin)
}
