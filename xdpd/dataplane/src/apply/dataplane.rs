//! The engine's API to the dataplane. It only coordinates the parts that hold the state.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;

use xdpd_host::{Host, LastRuns};
use xdpd_lists::Prefix;
use xdpd_policy::error::{Context, Result};
use xdpd_policy::{DeviceName, Sets};

use super::live::{CompiledInterface, Live};
use super::placer::Placer;
use super::prepare::{BuiltParts, Plan, Preparation, Present, Wait};
use super::retire::{Retired, Retirement};
use super::swap::{Selectors, Swap};
use super::view::{Attached, View};
use crate::attach::{Attachments, Goal, Wiring, check_layout};
use crate::load::kernel::Kernel;
use crate::load::tracepoints::{self, Tracepoints};
use crate::maps::pins::{self, PinDir};
use crate::observe::Observer;
use crate::resources::sets::SetMap;

pub struct Dataplane {
    kernel: Arc<Kernel>,
    observer: Arc<Observer>,
    placer: Placer,
    attachments: Attachments,
    preparation: Preparation,
    retirement: Retirement,
    /// `None` until the first swap.
    live: Option<Live>,
    tracepoints: Tracepoints,
    replaced_ledger: bool,
}

impl Dataplane {
    /// Adopts what is pinned. An earlier daemon's programs go on filtering until the first swap.
    pub fn open(
        pins: PinDir,
        host: &Host,
        last_runs: &LastRuns,
        secret: [u64; 3],
        sources_file: PathBuf,
    ) -> Result<Self> {
        check_layout(&pins)?;
        let (kernel, inherited) = Kernel::open(pins, secret, sources_file)?;
        let kernel = Arc::new(kernel);
        Ok(Self {
            attachments: Attachments::adopt(&kernel, inherited, host, last_runs)?,
            tracepoints: tracepoints::attach(&kernel),
            placer: Placer::read(&kernel.ledger)?,
            replaced_ledger: kernel.pins.has_other_ledger()?,
            observer: Arc::new(Observer::new(kernel.clone())),
            preparation: Preparation::default(),
            retirement: Retirement::start()?,
            live: None,
            kernel,
        })
    }

    /// Prepares a change for [`Self::swap`]. On `Pending`, wait for what [`Self::take_wait`]
    /// returns, and then call `prepare` again.
    pub fn prepare(&mut self, goal: &Goal<'_>) -> Poll<Result<Plan>> {
        let present = Present {
            kernel: &self.kernel,
            live: self.live.as_mut(),
            placer: &mut self.placer,
            attachments: &self.attachments,
            has_retired: !self.retirement.is_empty(),
        };
        self.preparation.advance(goal, present)
    }

    pub fn take_wait(&mut self) -> Option<Wait> {
        self.preparation.wait.take()
    }

    /// Stores the result of a [`Wait::Build`] for the next call of [`Self::prepare`].
    pub fn accept(&mut self, parts: Result<BuiltParts>) {
        self.preparation.parts = parts;
    }

    /// Stores a table of sets for the next swap. [`Self::prepare`] brings the table up to date.
    pub fn accept_sets(&mut self, table: SetMap) {
        let mut parts = BuiltParts::default();
        parts.sets = Some(table);
        self.accept(Ok(parts));
    }

    /// Schedules the caller's own slow work as the next [`Wait::Build`].
    pub fn order_work(&mut self, work: impl FnOnce() + Send + 'static) {
        self.preparation.wait = Some(Wait::Build(Box::new(|| {
            work();
            Ok(BuiltParts::default())
        })));
    }

    pub fn is_preparing(&self) -> bool {
        self.preparation.has_parts()
    }

    /// Frees the parts that were built for a change, once it has finished or failed.
    pub fn abandon(&mut self) {
        if let Some(unused) = self.preparation.abandon() {
            self.retirement.add(unused);
        }
    }

    /// Puts the new policy in force, atomically for each packet. On failure the old policy stays.
    pub fn swap(&mut self, goal: &Goal<'_>, plan: Plan) -> Result<()> {
        let Self { kernel, observer, placer, attachments, retirement, live, .. } = self;
        Swap { kernel, observer, placer, attachments, retirement, live }.run(goal, plan)
    }

    /// The prefixes at which `sets` differs from the table in force. `None` if building a new table
    /// would be quicker.
    pub fn edits_towards(&self, sets: &Sets) -> Option<Vec<Prefix>> {
        self.live.as_ref()?.sets.edits_towards(sets, usize::MAX)
    }

    /// Changes single entries in place, so packets may see the edits one by one. Returns false, and
    /// changes nothing, if that would take long or the table is full. The change then needs a swap.
    pub fn edit(&mut self, sets: &Sets, edits: &[Prefix]) -> bool {
        let Some(live) = &mut self.live else { return false };
        let had_bans = live.has_bans;
        let is_done = live.edit(sets, edits, &mut self.retirement.reclaimer);
        if live.has_bans != had_bans {
            self.refresh_selectors();
        }
        is_done
    }

    /// Whether the table of sets is nearly full, and should be rebuilt before it refuses an edit.
    pub fn sets_need_rebuild(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.sets.is_worn())
    }

    /// Updates each link's flags for bans, captures and sampling.
    pub fn refresh_selectors(&self) {
        if let Some(live) = &self.live {
            Selectors { kernel: &self.kernel, observer: &self.observer }
                .refresh(live, &self.attachments);
        }
    }

    /// Updates the devices that the `route` action may send out of. Many drivers can transmit only
    /// once an XDP program is attached, so the engine also calls this after each swap.
    pub fn follow_routes(&self, host: &Host) {
        let Some(live) = &self.live else { return };
        if let Err(cause) = live.wiring.set_route_egresses(&self.kernel.ledger, host) {
            tracing::warn!("cannot update the devices that routes lead to: {cause}");
        }
    }

    /// Whether the host has changed in a way that needs a swap.
    pub fn is_outdated(&self, host: &Host) -> bool {
        self.live.as_ref().is_none_or(|live| {
            live.wiring != Wiring::of(&live.policy, host)
                || live.wiring.lost_a_device(&self.kernel.ledger, &live.placement.device_slots)
                || self.attachments.are_outdated(host)
                || self.have_callees_changed()
        })
    }

    pub fn lacks_a_tc_program(&mut self) -> bool {
        self.live.as_ref().is_some_and(|live| self.attachments.lack_a_tc_program(&live.wiring))
    }

    /// The kernel does not announce a newly pinned program, so the engine polls this every second.
    pub fn have_callees_changed(&self) -> bool {
        self.live.as_ref().is_some_and(|live| live.callees.have_changed(&self.kernel))
    }

    /// Whether a retry may succeed: attaching failed on a device that exists and has no program.
    pub fn was_refused(&self, host: &Host) -> bool {
        let is_free =
            |name: &DeviceName| host.ethernet(name).is_ok_and(|device| device.program.is_none());
        let pass_throughs = self.live.iter().flat_map(|live| &live.wiring.pass_throughs);
        self.attachments.unattached.keys().chain(pass_throughs).any(is_free)
    }

    /// Returns the indexes of the devices that xdpd has attached to or detached from since the last
    /// call. The kernel sends no netlink event for those changes.
    pub fn take_touched_devices(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.attachments.touched)
    }

    /// `None` if the interface is not in the policy in force.
    pub fn compiled_interface(&self, interface: &DeviceName) -> Option<CompiledInterface> {
        self.live.as_ref()?.compiled_interface(interface)
    }

    pub fn view(&self) -> View {
        let Self { kernel, attachments, .. } = self;
        let live = self.live.as_ref();
        let links = attachments.links.iter();
        let attached = links.filter_map(|(name, link)| Some((name.clone(), Attached::of(link)?)));
        let blind_queues = live.and_then(|live| live.programs.queues.as_ref()?.as_ref().err());
        let blind_queues = blind_queues.map(|cause| {
            format!("reserve and spill are off, since no queue's depth can be seen: {cause}")
        });
        let has_routes = live.is_some_and(|live| !live.wiring.routes.is_empty());
        let mut features = live.iter().flat_map(|live| live.interfaces.values());
        let has_cookies = features.any(|(_, uses)| uses.syncookies != 0);
        let route_problem = kernel.ipsec.get().and_then(|settings| settings.as_ref().err());
        View {
            ledger: kernel.ledger.clone(),
            observer: self.observer.clone(),
            placement: live.map(|live| live.placement.clone()).unwrap_or_default(),
            attached: attached.collect(),
            unattached: attachments.unattached.clone(),
            devices: self.placer.devices(),
            tracepoints: self.tracepoints.clone(),
            replaced_ledger: self.replaced_ledger,
            problems: attachments.problems.iter().cloned().chain(blind_queues).collect(),
            absent_programs: live.iter().flat_map(|live| live.callees.problems()).collect(),
            route_problem: route_problem.filter(|_| has_routes).map(|cause| cause.message.clone()),
            has_routes,
            return_paths: has_cookies.then(|| kernel.return_paths().ok().cloned()).flatten(),
            sources: live
                .filter(|live| live.wiring.learns_sources)
                .and_then(|_| kernel.sources.lock().clone()),
            queues_before: live.map(|live| live.queues_before.clone()).unwrap_or_default(),
            kernel: kernel.clone(),
        }
    }

    /// Frees a large value on the background thread after a grace period. By then readers have
    /// probably dropped their references, so the slow freeing does not fall to a reader.
    pub fn discard(&mut self, value: impl Send + 'static) {
        self.retirement.add(Retired { bulk: vec![Box::new(value)], ..Retired::default() });
    }

    /// Runs slow work that nobody waits for.
    pub fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        self.retirement.reclaimer.run(work);
    }

    pub fn has_retired(&self) -> bool {
        !self.retirement.is_empty()
    }

    /// Frees whatever has waited out its grace period. Returns false if there was nothing.
    pub fn reap(&mut self) -> bool {
        self.retirement.reap(&mut self.placer, &self.kernel.dispatch)
    }

    /// Removes the map entries and pins that the policy in force does not need. Returns false if it
    /// must first wait for a grace period. Do not call it while a change is being prepared.
    pub fn tidy_up(&mut self, host: &Host) -> bool {
        self.reap();
        if self.retirement.holds_old_wiring() {
            self.preparation.wait = Some(Wait::Grace);
            return false;
        }
        if std::mem::take(&mut self.retirement.needs_tidying)
            && let Err(cause) = self.remove_unused(host)
        {
            tracing::warn!("cannot remove what the datapath no longer uses: {cause}");
        }
        true
    }

    fn remove_unused(&mut self, host: &Host) -> Result<()> {
        let Some(live) = &self.live else { return Ok(()) };
        let Kernel { ledger, pins: pin_dir, .. } = &*self.kernel;
        self.placer.release_other_devices(&live.policy);
        let links = &self.attachments.links;
        let filters = links.values().filter(|link| !link.is_pass_through());
        let entry_ids: BTreeSet<u32> = filters.map(|link| link.entry.id).collect();
        let tidy = || {
            let slots = &live.placement.device_slots;
            live.wiring.remove_others(ledger, slots, |name| links.contains_key(name))?;
            let mut gone = ledger.owners.keys()?.into_iter().filter(|id| !entry_ids.contains(id));
            gone.try_for_each(|id| ledger.owners.remove(id))
        };
        tidy().context("a map update failed")?;
        self.attachments.remove_unused_tc_programs(&live.wiring, host)?;
        let mut unused = pins::list(&pin_dir.sockets())?;
        unused.retain(|pin| {
            pins::device_of(pin).is_none_or(|name| !live.policy.interfaces.contains_key(&name))
        });
        unused.extend((!live.programs.watches_egress()).then(|| pin_dir.flows()));
        if !live.wiring.learns_sources {
            self.kernel.sources.lock().take();
            unused.push(pin_dir.sources());
        }
        unused.extend(live.programs.queues.is_none().then(|| pin_dir.queues()));
        unused.extend(pin_dir.other_layouts()?);
        unused.extend(pin_dir.replaced_maps()?);
        unused.iter().try_for_each(|path| pins::remove(path))
    }
}
