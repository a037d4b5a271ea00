//! Takes snapshots of the host and runs other kernel queries, each with a timeout.
//!
//! Netlink, ethtool and sysfs all sleep on the kernel's RTNL lock, which a hung driver can hold for
//! ever. Nothing interrupts that sleep, so each query runs on a thread that can be abandoned.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, thread};

use xdpd_policy::error::{Context, Result, error};

use crate::devices::{Device, Host, Setup, drivers::Need, topology::Topology};
use crate::kernel::system::{online_cpus, possible_cpus};
use crate::netlink::{features, links, news::News};
use crate::nic::Setting;
use crate::sys::ethtool::{self, Features};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Prober {
    /// The thread of the last query that timed out.
    overdue: Option<thread::JoinHandle<()>>,
    last: Arc<Host>,
}

impl Prober {
    /// Runs `query`. Fails at once if an earlier query still hangs, so that threads never pile up.
    pub fn ask<T: Send + 'static>(
        &mut self,
        query: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let no_answer = || {
            let seconds = QUERY_TIMEOUT.as_secs();
            error!(
                Failed,
                "the kernel has not answered a query of its devices or CPUs in {seconds} s; \
                 the filter stays as it is. `dmesg` may show a hung driver"
            )
        };
        if self.overdue.as_ref().is_some_and(|worker| !worker.is_finished()) {
            return Err(no_answer());
        }
        let (reply, answer) = mpsc::channel();
        let run = move || drop(reply.send(query()));
        let worker = thread::Builder::new().name("query".into()).spawn(run);
        let worker = worker.context("cannot start a thread")?;
        answer.recv_timeout(QUERY_TIMEOUT).map_err(|_| {
            self.overdue = Some(worker);
            no_answer()
        })?
    }

    /// Reads all devices. A failed query is an error, and never looks like a missing device.
    pub fn host(&mut self) -> Result<Arc<Host>> {
        self.host_expecting(self.last.devices.keys().copied().collect())
    }

    /// Like [`Self::host`]. `expected` are the indexes of devices that were there a moment ago.
    pub fn host_expecting(&mut self, expected: BTreeSet<u32>) -> Result<Arc<Host>> {
        self.read(move |_| links::devices(&expected))
    }

    /// Reads only the devices that `news` reports as changed. With no change it makes no query.
    pub fn host_by(&mut self, news: &News) -> Result<Arc<Host>> {
        let changed = news.take();
        let host = match changed.clone() {
            Some(changed) if changed.is_empty() => Ok(self.last.clone()),
            Some(changed) => self.read(move |last| links::devices_since(&last.devices, &changed)),
            None => self.host(),
        };
        host.inspect_err(|_| news.add(changed))
    }

    fn read(
        &mut self,
        devices: impl FnOnce(&Host) -> std::io::Result<BTreeMap<u32, Device>> + Send + 'static,
    ) -> Result<Arc<Host>> {
        let last = self.last.clone();
        let read = move || describe(devices(&last).context("cannot list the interfaces")?, &last);
        self.last = Arc::new(self.ask(read)?);
        Ok(self.last.clone())
    }
}

/// Adds what rtnetlink does not report: drivers, XDP features, NIC settings and CPUs.
fn describe(mut devices: BTreeMap<u32, Device>, last: &Host) -> Result<Host> {
    let (online_cpus, features) = (online_cpus()?, features::of_all());
    for device in devices.values_mut() {
        device.xdp_features =
            features.as_ref().ok().and_then(|all| all.get(&device.index)).copied();
        // An unchanged device was copied from the last snapshot, so it already has its driver.
        let has_changed = device.driver.is_empty();
        let known = last.by_index(device.index).filter(|known| {
            (&known.name, known.is_running, &last.online_cpus)
                == (&device.name, device.is_running, &online_cpus)
        });
        device.topology = match known {
            Some(known) => known.topology.clone(),
            None => device.sysfs_dir().map(Topology::of).unwrap_or_default(),
        };
        // If the driver's name could not be read last time, try again.
        device.driver = match known.filter(|known| !known.driver.is_empty()) {
            Some(known) => known.driver.clone(),
            None => ethtool::driver(&device.name).unwrap_or_default(),
        };
        if has_changed && device.is_ethernet {
            device.setup = read_setup(device);
        }
    }
    let possible_cpus = match last.possible_cpus {
        0 => possible_cpus()?.len() as u32,
        known => known,
    };
    Ok(Host { possible_cpus, ..Host::new(devices, online_cpus) })
}

/// Reads a NIC's settings. A setting that the driver does not report counts as off.
fn read_setup(device: &Device) -> Setup {
    let (name, needs) = (&device.name, device.needs());
    let (channels, max_channels) = ethtool::channels(name).unwrap_or_default();
    let features = Features::of(name);
    let is_on = |setting: Setting| {
        features.as_ref().is_ok_and(|features| features.is_active(&setting.to_string()))
    };
    let functions = || {
        let dir = needs.contains(&Need::NoVirtualFunctions).then(|| device.sysfs_dir())??;
        fs::read_to_string(dir.join("device/sriov_numvfs")).ok()?.trim().parse().ok()
    };
    // Most devices are virtual and have no interrupts, so skip /sys for them.
    let dir = (!device.topology.interrupt_cpus.is_empty()).then(|| device.sysfs_dir()).flatten();
    Setup {
        interrupt_cpus: dir.map(Topology::of).unwrap_or_default().interrupt_cpus,
        channels,
        max_channels,
        has_lro: is_on(Setting::Lro),
        has_hardware_gro: is_on(Setting::HardwareGro),
        has_striding_rq: needs.iter().any(|need| matches!(need, Need::NoStridingRq(_)))
            && ethtool::private_flag(name, "rx_striding_rq").unwrap_or(false),
        virtual_functions: functions().unwrap_or(0),
    }
}
