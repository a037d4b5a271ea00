//! Asks the host questions, and never waits long for an answer.
//!
//! Netlink, ethtool and sysfs all sleep on the kernel's RTNL lock, which a hung driver can hold for
//! good. Nothing interrupts that sleep, so each query runs on a thread that can be left behind.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use super::topology::Topology;
use super::{Host, features, online_cpus, rtnetlink};
use crate::error::{Context, Result, error};
use crate::sys::ethtool;

const QUERY_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Prober {
    /// Alive while a query that ran out of time is still running.
    overdue: Weak<()>,
    last: Arc<Host>,
}

impl Prober {
    /// While an earlier query hangs this fails at once, so neither threads nor delays pile up.
    pub fn ask<T: Send + 'static>(
        &mut self,
        query: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let no_answer = || {
            let seconds = QUERY_TIME.as_secs();
            error!(
                Failed,
                "the kernel has not answered a query of its devices or CPUs in {seconds} s; \
                 the filter stays as it is. `dmesg` may show a hung driver"
            )
        };
        if self.overdue.strong_count() > 0 {
            return Err(no_answer());
        }
        let (running, (reply, answer)) = (Arc::new(()), mpsc::channel());
        let watched = Arc::downgrade(&running);
        let run = move || {
            let _running = running;
            let _ = reply.send(query());
        };
        thread::Builder::new().name("query".into()).spawn(run).context("cannot start a thread")?;
        answer.recv_timeout(QUERY_TIME).map_err(|_| {
            self.overdue = watched;
            no_answer()
        })?
    }

    /// The host as it is now, or an error: never a host that lacks a device through a failure.
    pub fn host(&mut self) -> Result<Arc<Host>> {
        self.host_expecting(self.last.devices.keys().copied().collect())
    }

    /// `expected` are the indexes of devices that were there a moment ago.
    pub fn host_expecting(&mut self, expected: BTreeSet<u32>) -> Result<Arc<Host>> {
        let last = self.last.clone();
        self.last = Arc::new(self.ask(move || read_host(&last, &expected))?);
        Ok(self.last.clone())
    }
}

fn read_host(last: &Host, expected: &BTreeSet<u32>) -> Result<Host> {
    let mut devices = rtnetlink::devices(expected).context("cannot list the interfaces")?;
    let (online_cpus, can_transmit) = (online_cpus()?, features::can_transmit());
    for device in devices.values_mut() {
        device.can_transmit =
            can_transmit.as_ref().ok().and_then(|it| it.get(&device.index)).copied();
        let known = last.by_index(device.index).filter(|known| {
            (&known.name, known.is_running, &last.online_cpus)
                == (&device.name, device.is_running, &online_cpus)
        });
        device.topology = known.map_or_else(|| Topology::of(device), |it| it.topology.clone());
        // A driver that could not be read is asked for again.
        device.driver = match known.filter(|known| !known.driver.is_empty()) {
            Some(known) => known.driver.clone(),
            None => ethtool::driver(&device.name).unwrap_or_default(),
        };
    }
    Ok(Host::new(devices, online_cpus))
}
