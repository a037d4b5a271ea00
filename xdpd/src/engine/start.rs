//! Starts the engine from the stored state, the config file and whatever is pinned.

use std::sync::Arc;

use tokio::sync::watch;
use tracing::warn;

use super::draft::Draft;
use super::transact::rolled_back;
use super::{Engine, Nics, Snapshot, Way, review};
use crate::config::{self, Source};
use crate::dataplane::{Dataplane, PinDir};
use crate::error::{Result, bail, one_line};
use crate::host::Netlink;
use crate::policy::{Policy, Time};
use crate::state::State;
use crate::store::Store;

impl Engine {
    /// Returns once a policy is in force: the file's, or else the last good one.
    pub fn start(source: &Source, pins: PinDir, store: Store, netlink: Netlink) -> Result<Self> {
        let mut stored = store.saved().cloned();
        let was_pending = stored.as_ref().is_some_and(|state| state.pending.is_some());
        if let Some(state) = &mut stored
            && state.next_deadline().is_some_and(|deadline| deadline <= Time::now())
        {
            state.expire(Time::now());
            state.revision += 1;
        }
        // The wait goes on across a restart, and no other change may come between.
        let is_pending = stored.as_ref().is_some_and(|state| state.pending.is_some());
        let from_file =
            (!is_pending).then(|| with_file(stored.clone().unwrap_or_default(), source));
        if let (None, Some(Err(cause))) = (&stored, &from_file) {
            return Err(cause.clone());
        }

        let host = Arc::new(netlink.host()?);
        let dataplane = Dataplane::open(pins, &host, store.secret)?;
        let (state, policy) = (State::default(), Arc::<Policy>::default());
        let first = Snapshot {
            state: state.clone(),
            policy: policy.clone(),
            host: host.clone(),
            view: dataplane.view(),
            reload_error: None,
            problems: Vec::new(),
        };
        let mut engine = Self {
            nics: Nics::read(&store)?,
            snapshots: watch::Sender::new(Arc::new(first)),
            reload_error: None,
            upkeep_error: None,
            timed_out: was_pending && !is_pending,
            has_garbage: true,
            state,
            policy,
            host,
            store,
            dataplane,
            netlink,
        };

        match (from_file.map(|state| engine.begin_with(state?)), stored) {
            (Some(Ok(())), _) | (None, None) => {}
            (Some(Err(cause)), None) => return Err(cause),
            (failure, Some(stored)) => {
                engine.reload_error = failure.and_then(Result::err).map(|cause| cause.message);
                engine.begin_with(stored)?;
            }
        }
        let saved = engine.catch_up_on_disk();
        engine.report_upkeep(saved);
        let draft = Draft::new(&engine.state.layers, &engine.host);
        review::all_own_subnets(&draft, &engine.policy).iter().for_each(|it| warn!("{it}"));
        engine.publish();
        Ok(engine)
    }

    /// A missing device or CPU is no reason to leave the other interfaces unprotected.
    fn begin_with(&mut self, state: State) -> Result<()> {
        let policy = Arc::new(state.layers.resolve()?);
        self.enforce(state, policy, Way::tolerant())
    }
}

fn with_file(mut state: State, source: &Source) -> Result<State> {
    let config = source.load()?;
    if state.has_rejected(&config.layers) {
        bail!(Refused, "{}", rolled_back(&state));
    }
    let before = state.layers.clone();
    state.layers.replace_file(&config.layers);
    state.layers.expire(Time::now());
    state.layers.resolve().map_err(|cause| config::locate(&state.layers.file, cause))?;
    state.revision += u64::from(!state.layers.is_same(&before));
    config.warnings.iter().for_each(|warning| warn!("{}", one_line(warning)));
    Ok(state)
}
