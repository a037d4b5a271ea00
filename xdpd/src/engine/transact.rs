//! Takes a request from draft to disk to kernel, wholly or not at all.

use std::sync::Arc;

use itertools::Itertools;
use tracing::{info, warn};
use xdpd_proto::v1::ChangeResult;

use super::change::{Change, some};
use super::draft::Draft;
use super::review::{self, MOST_WARNINGS};
use super::{Engine, Way};
use crate::dataplane::SetMap;
use crate::error::{Result, bail, one_line};
use crate::policy::{Layers, Name, Policy, Time};
use crate::state::{Pending, State};
use crate::{config, report};

#[derive(Default)]
pub struct Request {
    pub changes: Vec<Change>,
    /// Who asks, for the log.
    pub caller: String,
    pub expected_revision: Option<u64>,
    /// Zero for a change that needs no confirmation.
    pub confirm_seconds: u32,
    pub dry_run: bool,
    /// Those that came up while the request was being prepared.
    pub warnings: Vec<String>,
    pub prebuilt: Option<Box<SetMap>>,
}

impl Engine {
    pub fn transact(&mut self, request: Request) -> Result<ChangeResult> {
        let (caller, what) = (request.caller.clone(), one_line(&some(&request.changes)));
        let dry_run = request.dry_run;
        let rereads = request.changes.iter().any(|change| matches!(change, Change::Reload(_)));
        let outcome = self.try_transact(request);
        match &outcome {
            _ if dry_run => {}
            Ok(result) => {
                info!(%caller, revision = result.revision, changed = result.changed, "{what}");
                result.warnings.iter().for_each(|warning| warn!("{}", one_line(warning)));
                self.reload_error.take_if(|_| rereads);
            }
            Err(cause) => warn!(%caller, "refused: {what}: {}", one_line(&cause.message)),
        }
        self.publish();
        outcome
    }

    fn try_transact(&mut self, request: Request) -> Result<ChangeResult> {
        let (changes, confirm_seconds) = (&request.changes, request.confirm_seconds);
        let (now, revision) = (Time::now(), self.state.revision);
        if let Some(expected) = request.expected_revision.filter(|expected| *expected != revision) {
            bail!(
                Conflict,
                "the policy is at revision {revision}, not {expected}; look at it again"
            );
        }
        let only_edits = changes.iter().all(Change::is_edit);
        if !only_edits {
            self.look_at_host()?;
        }
        let host = self.host.clone();
        let mut draft = Draft::new(&self.state.layers, &host);
        draft.result.warnings = request.warnings;
        changes.iter().try_for_each(|change| draft.apply(change))?;
        if changes.iter().any(Change::reads_the_file) {
            draft.layers.expire(now);
            draft.result.differences = review::differences(&self.state.layers, &draft.layers);
            if confirm_seconds == 0 && self.state.has_rejected(&draft.layers) && !request.dry_run {
                bail!(Refused, "{}", rolled_back(&self.state));
            }
        }
        let policy = self.resolve(&mut draft, changes)?;
        review::add_warnings(&mut draft, changes, (&self.policy, &policy));

        let Draft { layers, mut result, required, .. } = draft;
        let view = self.dataplane.view();
        let must_attach = required.iter().any(|name| !view.attached.contains_key(name));
        // A ban that the pending change happens to make too must still outlast its rollback.
        let outlives =
            self.state.pending.as_ref().is_some_and(|it| add_bans(&mut it.before.clone(), changes));
        result.changed = must_attach || outlives || !layers.is_same(&self.state.layers);
        if result.changed && !request.dry_run {
            let mut next = State { revision: revision + 1, layers, ..self.state.clone() };
            self.arrange_confirmation(&mut next, changes, confirm_seconds, now)?;
            if confirm_seconds == 0 && changes.iter().any(|it| matches!(it, Change::Reload(_))) {
                next.rejected.take_if(|_| next.layers.file.text != self.state.layers.file.text);
            }
            let way = match changes.len() {
                1 if only_edits => Way::EntryByEntry,
                _ => Way::AllAtOnce { required: Some(required), prebuilt: request.prebuilt },
            };
            self.commit(next, policy, way)?;
            self.timed_out &= only_edits;
            let now_attached = self.dataplane.view().attached;
            let new = now_attached.iter().filter(|(name, _)| !view.attached.contains_key(*name));
            result.warnings.extend(new.filter_map(|(name, link)| {
                Some(format!(
                    "{name} is in generic mode, which is slower: {}",
                    link.fallback.as_ref()?
                ))
            }));
        }
        if !only_edits {
            let missing = self.dataplane.view().unattached.into_iter();
            result
                .warnings
                .extend(missing.map(|(name, why)| format!("{name} is not attached: {why}")));
            result.warnings.extend(self.nics.problems.iter().cloned());
            result.warnings.extend(report::redirect_problems(&self.snapshot()));
        }
        Ok(self.finish(result))
    }

    fn resolve(&self, draft: &mut Draft<'_>, changes: &[Change]) -> Result<Arc<Policy>> {
        if draft.layers.resolves_like(&self.state.layers) {
            draft.layers.check_capacities(&self.policy)?;
            return Ok(self.policy.clone());
        }
        let checked = draft.resolve(&self.state.layers, &self.policy).and_then(|policy| {
            let attached = self.dataplane.view().attached;
            review::check_against_host(draft, (&self.policy, &policy), &attached)?;
            Ok(Arc::new(policy))
        });
        match checked {
            Err(cause) if changes.iter().any(Change::reads_the_file) => {
                Err(config::locate(&draft.layers.file, cause))
            }
            checked => checked,
        }
    }

    /// Starts a wait for confirmation, or lets a ban through one that is running.
    fn arrange_confirmation(
        &self,
        next: &mut State,
        changes: &[Change],
        seconds: u32,
        now: Time,
    ) -> Result<()> {
        match &mut next.pending {
            None if seconds == 0 => {}
            None => {
                let deadline = now.after_seconds(seconds.into());
                next.pending = Some(Pending { deadline, before: self.state.layers.clone() });
            }
            Some(pending) if seconds == 0 && changes.iter().all(Change::is_ban) => {
                add_bans(&mut pending.before, changes);
            }
            Some(Pending { deadline, .. }) => bail!(
                Refused,
                "a change is waiting for confirmation until {deadline}, and only bans go through; \
                 run `xdpctl confirm` or `xdpctl rollback`"
            ),
        }
        Ok(())
    }

    /// The disk comes first, so that a full one touches no packet.
    pub(super) fn commit(&mut self, next: State, policy: Arc<Policy>, way: Way) -> Result<()> {
        self.store.save(&next)?;
        self.enforce(next, policy, way).inspect_err(|_| {
            // Should this fail too, upkeep tries again.
            self.store.save(&self.state).unwrap_or_else(|cause| warn!("{cause}"));
        })
    }

    pub fn confirm(&mut self, caller: &str) -> Result<ChangeResult> {
        if self.timed_out {
            bail!(Refused, "too late: the change was rolled back; make it again with --confirm");
        }
        self.end_wait(caller, "confirm", |next| {
            next.pending = None;
            if next.has_rejected(&next.layers) {
                next.rejected = None;
            }
        })
    }

    pub fn roll_back(&mut self, caller: &str) -> Result<ChangeResult> {
        self.end_wait(caller, "rollback", State::roll_back)
    }

    fn end_wait(&mut self, caller: &str, what: &str, end: fn(&mut State)) -> Result<ChangeResult> {
        let mut result =
            ChangeResult { changed: self.state.pending.is_some(), ..Default::default() };
        if result.changed {
            let mut next = State { revision: self.state.revision + 1, ..self.state.clone() };
            end(&mut next);
            if next.layers.is_same(&self.state.layers) {
                self.store.save(&next)?;
                (self.state, self.has_garbage) = (next, true);
            } else {
                next.layers.expire(Time::now());
                self.look_at_host()?;
                let policy = Arc::new(next.layers.resolve()?);
                let undoes_reload = self.state.awaits_confirmed_reload();
                self.commit(next, policy, Way::tolerant())?;
                self.note_rollback(undoes_reload);
            }
            info!(%caller, revision = self.state.revision, "{what}");
            self.publish();
        } else {
            result.warnings.push("no change is waiting for confirmation".into());
        }
        Ok(self.finish(result))
    }

    pub(super) fn note_rollback(&mut self, undid_reload: bool) {
        if undid_reload {
            self.reload_error = Some(rolled_back(&self.state));
        }
    }

    fn finish(&self, mut result: ChangeResult) -> ChangeResult {
        for lines in [&mut result.warnings, &mut result.differences] {
            *lines = std::mem::take(lines).into_iter().unique().collect();
            if lines.len() > MOST_WARNINGS {
                let more = lines.drain(MOST_WARNINGS..).count();
                lines.push(format!("and {more} more"));
            }
        }
        result.revision = self.state.revision;
        result.confirm_by = self.state.pending.as_ref().map(|pending| pending.deadline.to_string());
        result
    }
}

pub fn rolled_back(state: &State) -> String {
    let path = state.layers.file.path.display();
    format!("{path} was rolled back; edit it, or run `xdpctl reload --confirm 60s` and confirm it")
}

/// False if they were all there. An address that this config excludes stays out through that.
fn add_bans(layers: &mut Layers, changes: &[Change]) -> bool {
    let (block, mut is_news) = (layers.sets.entry(Name::block()).or_default(), false);
    for change in changes.iter().filter(|change| change.is_ban()) {
        let Change::AddEntries { prefixes, expiry, .. } = change else { continue };
        block.in_runtime = true;
        prefixes.iter().for_each(|&prefix| is_news |= block.runtime.add(prefix, *expiry));
    }
    is_news
}
