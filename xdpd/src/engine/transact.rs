//! Takes a request from a draft into the kernel and onto the disk, wholly or not at all.

use std::sync::Arc;

use itertools::Itertools;
use tracing::{info, warn};
use xdpd_proto::v1::ChangeResult;

use super::change::{Change, some};
use super::confirm::{add_bans, rolled_back};
use super::draft::Draft;
use super::enforce::{Saving, Way};
use super::review::{self, MOST_WARNINGS};
use super::{Engine, lockout, presence};
use crate::dataplane::SetMap;
use crate::error::{Result, bail, one_line};
use crate::policy::{Policy, Session, Time};
use crate::state::State;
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
    /// The caller's own, which the change must not cut off.
    pub session: Option<Session>,
    /// Those that came up while the request was being prepared.
    pub warnings: Vec<String>,
    pub prebuilt: Option<Box<SetMap>>,
}

impl Engine {
    pub fn transact(&mut self, mut request: Request) -> Result<ChangeResult> {
        let (caller, what) = (request.caller.clone(), one_line(&some(&request.changes)));
        let changes = std::mem::take(&mut request.changes);
        let (dry_run, awaits_confirmation) = (request.dry_run, request.confirm_seconds > 0);
        let outcome = self.try_transact(&changes, request);
        match &outcome {
            _ if dry_run => {}
            Ok(result) => {
                info!(%caller, revision = result.revision, changed = result.changed, "{what}");
                result.warnings.iter().for_each(|warning| warn!("{}", one_line(warning)));
                if changes.iter().any(Change::is_reload) {
                    (self.reload_error, self.waiting_config) = (None, None);
                }
                // A ban may come between a lapse and its late confirmation, and changes nothing of that.
                let is_other_change = result.changed && !changes.iter().all(Change::is_edit);
                self.timed_out &= !awaits_confirmation && !is_other_change;
                changes.into_iter().for_each(|change| self.recent_edits.record(change));
            }
            Err(cause) => warn!(%caller, "refused: {what}: {}", one_line(&cause.message)),
        }
        self.publish();
        outcome
    }

    fn try_transact(&mut self, changes: &[Change], request: Request) -> Result<ChangeResult> {
        let confirm_seconds = request.confirm_seconds;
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
        let mut draft = Draft::new(&self.state.layers, &host, &self.recent_edits);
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
        if changes.iter().any(|change| matches!(change, Change::Reload(_) | Change::Reset)) {
            // First, because a long list of warnings is cut short.
            result
                .warnings
                .splice(..0, presence::loss_warnings((&self.policy, &policy), &view, &host));
        }
        let cut_off = request.session.and_then(|session| {
            let (old, new) = ((&*self.policy, &self.state.layers.sets), (&*policy, &layers.sets));
            lockout::cuts_off(session, old, new, &host)
        });
        result.warnings.extend(cut_off.clone());
        let must_attach = required.iter().any(|name| !view.attached.contains_key(name));
        // A ban that the pending change happens to make too must still outlast its rollback.
        let outlives =
            self.state.pending.as_ref().is_some_and(|it| add_bans(&mut it.before.clone(), changes));
        result.changed = must_attach || outlives || !layers.is_same(&self.state.layers);
        if result.changed && !request.dry_run {
            let mut next = State { revision: revision + 1, layers, ..self.state.clone() };
            self.arrange_confirmation(&mut next, changes, confirm_seconds)?;
            if let Some(cause) = cut_off {
                bail!(CutsOff, "{cause}");
            }
            if confirm_seconds == 0 && changes.iter().any(Change::is_reload) {
                next.rejected.take_if(|_| next.layers.file.text != self.state.layers.file.text);
            }
            let way = match changes.len() {
                1 if only_edits => Way::EntryByEntry,
                _ => Way::AllAtOnce { required: Some(required), prebuilt: request.prebuilt },
            };
            let is_way_back = changes.iter().all(Change::only_removes);
            self.enforce(
                next,
                policy,
                way,
                if is_way_back { Saving::Later } else { Saving::Required },
            )?;
            let now_attached = self.dataplane.view().attached;
            let new = now_attached.iter().filter(|(name, _)| !view.attached.contains_key(*name));
            result.warnings.extend(new.filter_map(|(name, link)| {
                Some(format!(
                    "{name} is in generic mode, which is slower: {}",
                    link.fallback.as_ref()?
                ))
            }));
        }
        if !request.dry_run {
            // Even a repeat that changed nothing must not pass for durable while it is not.
            self.catch_up_on_disk();
            result.warnings.splice(..0, self.disk_problem.clone());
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
            let policy = draft.host.with_aliases(Arc::new(policy));
            if changes.iter().any(Change::is_reload) {
                presence::check_required(&policy, draft.host)?;
            }
            let attached = self.dataplane.view().attached;
            review::check_against_host(draft, (&self.policy, &policy), &attached)?;
            Ok(policy)
        });
        match checked {
            Err(cause) if changes.iter().any(Change::reads_the_file) => {
                Err(config::locate(&draft.layers.file, cause))
            }
            checked => checked,
        }
    }

    pub(super) fn finish(&self, mut result: ChangeResult) -> ChangeResult {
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
