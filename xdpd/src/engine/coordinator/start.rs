//! Starts the engine from the stored state, the config file and whatever is pinned.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;
use xdpd_dataplane::{Dataplane, PinDir};
use xdpd_host::Host;
use xdpd_policy::error::{Result, bail, error, one_line};
use xdpd_policy::{Layers, Policy, Time};

use super::Engine;
use super::confirm::rolled_back;
use super::enforce::{Durability, Method};
use crate::config::{self, Source};
use crate::engine::changes::{Draft, RecentEdits, presence, review};
use crate::engine::parts::{HostTracker, LastRunLog, Nics, Publisher, Storage};
use crate::history::History;
use crate::state::State;
use crate::store::Store;

impl Engine {
    /// Returns once a policy is in force: the file's, or else the last good one.
    ///
    /// `fetch_allow_lists` is called only if there is no stored policy to run meanwhile.
    pub fn start(
        source: &Source,
        pins: PinDir,
        mut store: Store,
        sources_file: PathBuf,
        history: History,
        fetch_allow_lists: impl FnOnce(&mut Layers, &mut Store) -> Result<()>,
    ) -> Result<Self> {
        let mut stored = store.saved();
        let was_pending = stored.as_ref().is_some_and(|state| state.pending.is_some());
        if let Some(state) = &mut stored {
            let before = state.layers.clone();
            let is_due = state.time_to_policy_deadline() == Some(Duration::ZERO);
            state.expire(Time::now());
            state.revision += u64::from(is_due || !state.layers.is_same(&before));
        }
        // A wait for confirmation survives a restart, and the config file is not read during it.
        let is_pending = stored.as_ref().is_some_and(|state| state.pending.is_some());
        let tracker = HostTracker::open(&pins)?;
        let host = tracker.current().clone();
        let mut from_file =
            (!is_pending).then(|| with_file(stored.clone().unwrap_or_default(), source, &host));
        match (&stored, &mut from_file) {
            (None, Some(Err(cause))) => return Err(cause.clone()),
            (None, Some(Ok(first))) => fetch_allow_lists(&mut first.layers, &mut store)?,
            _ => {}
        }

        let last_runs = LastRunLog::read(&store)?;
        let dataplane = Dataplane::open(pins, &host, &last_runs.runs, store.secret, sources_file)?;
        let mut engine = Self {
            state: State::default(),
            policy: Arc::default(),
            view: Arc::new(dataplane.view()),
            host: tracker,
            nics: Nics::read(&store)?,
            storage: Storage::new(store),
            history,
            dataplane,
            last_runs,
            recent_edits: RecentEdits::default(),
            publisher: Publisher::default(),
            has_turn: false,
            waiting_config: None,
            timed_out: was_pending && !is_pending,
        };

        // Collect garbage before the first save fills the disk: deleting needs free space too.
        if engine.store().check_spare_room().is_err() {
            engine.collect_garbage();
        }
        let begun = from_file.map(|state| {
            let state = state?;
            if let Some(stored) = &stored {
                // Refuse a list that does not fit, because afterwards no ban could be saved.
                if engine.store().check_spare_room().is_ok() {
                    engine.store().check_room_for_lists(&state.layers)?;
                }
                engine.check_for_losses(stored, &state)?;
            }
            engine.begin_with(state)
        });
        match (begun, stored) {
            (Some(Ok(())), _) | (None, None) => {}
            (Some(Err(cause)), None) => return Err(cause),
            (failure, Some(stored)) => {
                let failure = failure.and_then(Result::err);
                engine.publisher.reload_error = failure.map(|cause| cause.message);
                engine.begin_with(stored)?;
            }
        }
        engine.storage.is_saved = engine.storage.store.is_at(engine.state.revision);
        engine.catch_up_on_disk();
        let draft = Draft::new(&engine.state.layers, engine.host.current(), &engine.recent_edits);
        let subnets = review::all_own_subnets(&draft, &engine.policy);
        let absences = draft.host.absences_in_rules(&engine.policy);
        subnets.iter().chain(&absences).for_each(|warning| warn!("{}", one_line(warning)));
        Ok(engine)
    }

    /// Holds back a config that a reload would refuse: one that leaves an interface unfiltered, or
    /// that drops the members of an unfetched allow list. The stored policy runs meanwhile.
    fn check_for_losses(&mut self, stored: &State, next: &State) -> Result<()> {
        let checked = match stored.layers.to_fetch_before(&next.layers).first() {
            Some(name) => Err(error!(Refused, "the config waits for the first list of set {name}")),
            None => self.check_interfaces(&stored.layers, &next.layers),
        };
        checked.inspect_err(|_| self.waiting_config = Some(next.layers.clone()))?;
        let (old, new) = (stored_policy(&stored.layers), next.layers.resolve()?);
        let warnings = presence::loss_warnings((&old, &new), &self.view, self.host.current());
        warnings.iter().for_each(|warning| warn!("{warning}"));
        Ok(())
    }

    /// Fails while `config` has a missing interface in place of one that `running` filters.
    pub(super) fn check_interfaces(&self, running: &Layers, config: &Layers) -> Result<()> {
        let (file, host) = (&config.file, self.host.current());
        let (old, new) = (stored_policy(running), stored_policy(config));
        if let Some(lost) = presence::lost((&old, &new), &self.view, host).first()
            && let Err(cause) = presence::check_required(&file.policy, host)
        {
            let cause = config::locate(file, cause);
            bail!(Refused, "the config would leave {lost} unfiltered, so it waits: {cause}");
        }
        let checked = presence::check_for_typos(running, &file.policy, host);
        checked.map_err(|cause| config::locate(file, cause).prefixed("the config waits"))
    }

    /// Returns the config that startup has not been able to put in force yet.
    pub fn waiting_config(&self) -> Option<Layers> {
        self.waiting_config.clone()
    }

    /// Puts the first state in force. A missing device or CPU does not stop the other interfaces.
    fn begin_with(&mut self, state: State) -> Result<()> {
        let policy = Arc::new(state.layers.resolve()?);
        let outcome = self.wait_for(|engine| {
            engine.enforce(state.clone(), policy.clone(), &Method::Upkeep, Durability::Later)
        });
        self.wait_for(Self::settle);
        outcome
    }
}

/// Treats an invalid stored policy as empty, so that it cannot hold up a valid config file.
fn stored_policy(layers: &Layers) -> Policy {
    layers.resolve().unwrap_or_default()
}

fn with_file(mut state: State, source: &Source, host: &Host) -> Result<State> {
    let config = source.load()?;
    if state.has_rejected(&config.layers) {
        bail!(Refused, "{}", rolled_back(&state));
    }
    let before = state.layers.clone();
    state.layers.replace_file(&config.layers);
    host.use_names_of_file(&mut state.layers);
    state.layers.expire(Time::now());
    state.layers.check_losses(&before)?;
    state.layers.resolve().map_err(|cause| config::locate(&state.layers.file, cause))?;
    state.revision += u64::from(!state.layers.is_same(&before));
    config.warnings.iter().for_each(|warning| warn!("{}", one_line(warning)));
    Ok(state)
}
