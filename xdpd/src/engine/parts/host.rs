//! What the engine knows of the host's devices and CPUs.

use std::collections::BTreeSet;
use std::sync::Arc;

use xdpd_dataplane::PinDir;
use xdpd_host::{Host, News, Prober};
use xdpd_policy::DeviceName;
use xdpd_policy::error::{Context, Result};

pub struct HostTracker {
    current: Arc<Host>,
    /// The host that the dataplane was last brought in line with.
    followed: Arc<Host>,
    news: Arc<News>,
    prober: Prober,
}

impl HostTracker {
    pub fn open(pins: &PinDir) -> Result<Self> {
        let news = News::subscribe().context("cannot listen to rtnetlink")?;
        let mut prober = Prober::default();
        let current = prober.host_expecting(xdpd_dataplane::pinned_devices(pins)?)?;
        Ok(Self { followed: current.clone(), current, news, prober })
    }

    pub fn current(&self) -> &Arc<Host> {
        &self.current
    }

    /// Returns the host, and the prober, which runs queries about the host with a timeout.
    pub fn with_prober(&mut self) -> (&Arc<Host>, &mut Prober) {
        (&self.current, &mut self.prober)
    }

    /// Starts a thread that calls `on_change` whenever the kernel announces a change of a device.
    pub fn watch(&self, on_change: impl Fn() + Send + 'static) -> Result<()> {
        self.news.clone().watch(on_change).context("cannot start a thread")
    }

    /// Makes the next refresh read the devices with these indexes. `None` means the whole host.
    pub fn mark_stale(&self, indexes: Option<BTreeSet<u32>>) {
        self.news.add(indexes);
    }

    /// Rereads the devices that the kernel has announced as changed or that were marked stale.
    pub fn refresh(&mut self) -> Result<()> {
        self.prober.host_by(&self.news).map(|host| self.current = host)
    }

    pub fn have_cpus_changed(&mut self) -> bool {
        !self.prober.ask(xdpd_host::online_cpus).is_ok_and(|cpus| cpus == self.current.online_cpus)
    }

    pub fn has_changed_since_followed(&self, name: &DeviceName) -> bool {
        self.followed.device(name) != self.current.device(name)
    }

    pub fn mark_followed(&mut self, host: Arc<Host>) {
        self.followed = host;
    }
}
