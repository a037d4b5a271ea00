//! The loader, and the maps that all policies share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};

use aya::Ebpf;
use parking_lot::Mutex;
use xdpd_abi::settings::{IpsecSettings, ListenerSettings, Settings};
use xdpd_policy::Name;
use xdpd_policy::error::Result;

use super::dispatch::{Dispatch, Inherited, Stage};
use super::loader::{Loader, load_classifier};
use super::offsets;
use crate::maps::bindings::Bindings;
use crate::maps::pins::{self, PinDir};
use crate::resources::banks::RuleMap;
use crate::resources::flows::Flows;
use crate::resources::ledger::Ledger;
use crate::resources::reports::Reports;
use crate::resources::sampler::Sampler;
use crate::resources::sources::Sources;
use crate::routes::return_paths::ReturnPaths;

/// Everything that is needed to load programs. Any thread may use it.
pub struct Kernel {
    pub pins: PinDir,
    pub loader: Loader,
    pub ledger: Arc<Ledger>,
    pub dispatch: Arc<Dispatch>,
    pub sampler: Arc<Sampler>,
    /// The sampler program's two variants: without the flow table, then with it.
    pub sample_stages: Mutex<[Weak<Stage>; 2]>,
    /// The random key of the programs' hash functions.
    pub secret: [u64; 3],
    /// Offsets of the kernel's IPsec fields, looked up when a policy first has a `route` action.
    pub ipsec: OnceLock<Result<IpsecSettings>>,
    /// Offsets in the kernel's sockets, looked up when a policy first uses SYN cookies or `state`.
    pub listener: OnceLock<Result<ListenerSettings>>,
    /// Made when a policy first logs, bans or replies.
    pub reports: Arc<OnceLock<Reports>>,
    /// Made when a policy first needs the egress program.
    return_paths: OnceLock<Arc<ReturnPaths>>,
    /// `Some` while a policy needs the memory of sources.
    pub sources: Mutex<Option<Arc<Sources>>>,
    /// Where the known sources are kept across reboots.
    pub sources_file: PathBuf,
}

impl Kernel {
    /// Adopts the pinned maps. Also returns the programs that an earlier daemon has left.
    pub fn open(
        pins: PinDir,
        secret: [u64; 3],
        sources_file: PathBuf,
    ) -> Result<(Self, Inherited)> {
        let ledger = Arc::new(Ledger::open(&pins)?);
        let (dispatch, inherited) = Dispatch::open(&pins)?;
        pins::make_dir(&pins.callees())?;
        let kernel = Self {
            loader: Loader::new(&pins)?,
            sampler: Arc::new(Sampler::new(dispatch.contexts.clone())?),
            dispatch: Arc::new(dispatch),
            sample_stages: Mutex::default(),
            ipsec: OnceLock::new(),
            listener: OnceLock::new(),
            reports: Arc::default(),
            return_paths: OnceLock::new(),
            sources: Mutex::default(),
            sources_file,
            pins,
            ledger,
            secret,
        };
        Ok((kernel, inherited))
    }

    pub fn pin_of_program(&self, name: &Name) -> PathBuf {
        self.pins.callees().join(pins::pin_name(name))
    }

    pub fn listener_if(&self, is_needed: bool) -> ListenerSettings {
        let found = is_needed.then(|| self.listener.get_or_init(offsets::of_listener));
        found.and_then(|settings| settings.clone().ok()).unwrap_or_default()
    }

    pub fn reports(&self) -> Result<&Reports> {
        crate::resources::get_or_create(&self.reports, Reports::create)
    }

    pub fn return_paths(&self) -> Result<&Arc<ReturnPaths>> {
        crate::resources::get_or_create(&self.return_paths, || ReturnPaths::create().map(Arc::new))
    }

    pub fn open_sources(&self) -> Result<Arc<Sources>> {
        let mut sources = self.sources.lock();
        match &*sources {
            Some(open) => Ok(open.clone()),
            None => {
                Ok(sources.insert(Sources::open(&self.pins, &self.sources_file)?.into()).clone())
            }
        }
    }

    /// Loads the TC program that records outgoing flows and SYN-ACKs.
    pub fn egress_object(&self, learns_sources: bool) -> Result<Ebpf> {
        let mut maps = Bindings::default();
        if learns_sources {
            self.open_sources()?.bind(&mut maps);
        }
        Flows::open(&self.pins)?.bind(&mut maps);
        self.return_paths()?.bind(&mut maps);
        let constants = RuleMap::without_rules(self.secret)?;
        let mut settings =
            Settings { tables: constants.settings(Default::default()), ..Settings::default() };
        settings.uses.sources = learns_sources.into();
        let mut object = self.loader.object(&settings, &maps)?;
        // Load while `constants` is still open, since the instructions refer to its descriptor.
        load_classifier(&mut object, "xdpd_egress").map(|()| object)
    }

    /// Loads the TC program that turns XDP metadata into the skb's mark.
    pub fn mark_object(&self) -> Result<Ebpf> {
        let mut object = self.loader.object(&Settings::default(), &Bindings::default())?;
        load_classifier(&mut object, "xdpd_mark").map(|()| object)
    }
}
