//! Takes a request from a draft into the kernel and onto the disk, all or nothing.

use std::sync::Arc;
use std::task::{Poll, ready};

use tracing::{info, warn};
use xdpd_policy::error::{Result, bail, one_line};
use xdpd_policy::{DeviceName, Policy, Time};

use super::Engine;
use super::confirm::{add_bans, rolled_back};
use super::enforce::{Durability, Method};
use crate::config;
use crate::engine::changes::{Change, Draft, Proposal, Receipt, Request, short_list};
use crate::engine::changes::{lockout, presence, review};
use crate::state::State;

impl Engine {
    pub fn transact(&mut self, request: &mut Request) -> Poll<Result<Receipt>> {
        let outcome = ready!(self.try_transact(request));
        let Request { caller, changes, .. } = &*request;
        let what = one_line(&short_list(changes));
        match &outcome {
            _ if request.dry_run || request.is_automatic => {}
            Ok(receipt) => {
                info!(%caller, revision = receipt.revision, changed = receipt.changed, "{what}");
                receipt.warnings.iter().for_each(|warning| warn!("{}", one_line(warning)));
                if changes.iter().any(Change::is_reload) {
                    self.publisher.reload_error = None;
                    self.waiting_config = None;
                }
                // A ban does not clear `timed_out`: a late confirmation must still be refused.
                let is_other_change = receipt.changed && !changes.iter().all(Change::is_edit);
                self.timed_out &= request.confirm_seconds == 0 && !is_other_change;
                changes.iter().for_each(|change| self.recent_edits.record(change));
            }
            Err(cause) => warn!(%caller, "refused: {what}: {}", one_line(&cause.message)),
        }
        self.publish();
        Poll::Ready(outcome)
    }

    fn try_transact(&mut self, request: &mut Request) -> Poll<Result<Receipt>> {
        let only_edits = request.changes.iter().all(Change::is_edit);
        if !std::mem::replace(&mut request.is_begun, true)
            && request.changes.iter().any(Change::concerns_the_host)
        {
            self.nics.mark_stale();
            self.refresh_host()?;
        } else if !only_edits {
            self.refresh_devices()?;
        }
        if let Some(table) = request.prebuilt.take() {
            self.dataplane.accept_sets(*table);
        }
        let proposal =
            match request.proposal.take().filter(|earlier| self.is_still_basis_of(earlier)) {
                Some(proposal) => *proposal,
                None => self.propose(request)?,
            };
        // Keep no proposal that needs confirmation, or its deadline would run during the build.
        let may_keep = request.is_single_edit() && request.confirm_seconds == 0;
        request.proposal = may_keep.then(|| Box::new(proposal.clone()));
        let Proposal { mut receipt, next, policy, required } = proposal;
        if let Some(next) = next {
            let method = match request.is_automatic {
                _ if request.is_single_edit() && Arc::ptr_eq(&policy, &self.policy) => {
                    Method::EntryByEntry
                }
                true => Method::Upkeep,
                false => Method::Requested(required),
            };
            let cannot_wait =
                request.is_automatic || request.changes.iter().all(Change::only_removes);
            let durability = if cannot_wait { Durability::Later } else { Durability::Required };
            let before = self.view.clone();
            ready!(self.enforce(next, policy, &method, durability))?;
            let snapshot = self.snapshot();
            let is_new = |name: &&DeviceName| !before.attached.contains_key(*name);
            for name in self.view.attached.keys().filter(is_new) {
                let fallback = snapshot.fallback(name);
                receipt.warnings.extend(fallback.map(|why| format!("{name} is {why}")));
            }
        }
        if !request.dry_run {
            // Save even if nothing changed, so that the reply warns if the state is not durable.
            self.catch_up_on_disk();
            receipt.warnings.splice(..0, self.storage.disk_problem.clone());
        }
        if !only_edits {
            let missing = self.view.unattached.iter();
            let missing = missing.map(|(name, why)| format!("{name} is not attached: {why}"));
            receipt.warnings.extend(missing);
            receipt.warnings.extend(self.nics.problems());
            receipt.warnings.extend(self.snapshot().redirect_problems());
        }
        Poll::Ready(Ok(self.finish(receipt)))
    }

    fn is_still_basis_of(&self, edit: &Proposal) -> bool {
        edit.next.as_ref().is_some_and(|next| next.revision == self.state.revision + 1)
            && Arc::ptr_eq(&edit.policy, &self.policy)
    }

    fn propose(&self, request: &Request) -> Result<Proposal> {
        let (changes, confirm_seconds) = (&request.changes[..], request.confirm_seconds);
        let (now, revision) = (Time::now(), self.state.revision);
        if let Some(expected) = request.expected_revision.filter(|expected| *expected != revision) {
            bail!(
                Conflict,
                "the policy is at revision {revision}, not {expected}; look at it again"
            );
        }
        let (host, view) = (self.host.current(), &self.view);
        let mut draft = Draft::new(&self.state.layers, host, &self.recent_edits);
        draft.receipt.warnings = request.warnings.clone();
        changes.iter().try_for_each(|change| draft.apply(change))?;
        if changes.iter().any(Change::reads_the_file) {
            draft.layers.expire(now);
            draft.layers.check_losses(&self.state.layers)?;
            draft.receipt.differences = review::differences(&self.state.layers, &draft.layers);
            if confirm_seconds == 0 && self.state.has_rejected(&draft.layers) && !request.dry_run {
                bail!(Refused, "{}", rolled_back(&self.state));
            }
        }
        let policy = self.resolve(&mut draft, changes)?;
        review::add_warnings(&mut draft, changes, (&self.policy, &policy));

        let Draft { layers, mut receipt, required, .. } = draft;
        if changes.iter().any(|change| matches!(change, Change::Reload(_) | Change::Reset { .. })) {
            // These go first, because a long list of warnings is cut short.
            let losses = presence::loss_warnings((&self.policy, &policy), view, host);
            receipt.warnings.splice(..0, losses);
        }
        let cut_off = request.session.and_then(|session| {
            let (old, new) = ((&*self.policy, &self.state.layers.sets), (&*policy, &layers.sets));
            lockout::cuts_off(session, old, new, host)
        });
        receipt.warnings.extend(cut_off.clone());
        receipt.cuts_off.clone_from(&cut_off);
        let must_attach = required.iter().any(|name| !view.attached.contains_key(name));
        // Repeating a ban of the pending change is a change: the ban now survives a rollback.
        let pending = self.state.pending.as_ref();
        let outlives =
            pending.is_some_and(|pending| add_bans(&mut pending.before.clone(), changes));
        receipt.changed = must_attach || outlives || !layers.is_same(&self.state.layers);
        if !receipt.changed || request.dry_run {
            return Ok(Proposal { receipt, next: None, policy, required });
        }
        let mut next = State { revision: revision + 1, layers, ..self.state.clone() };
        self.arrange_confirmation(&mut next, changes, confirm_seconds)?;
        if let Some(cause) = cut_off {
            bail!(CutsOff, "{cause}");
        }
        if confirm_seconds == 0 && changes.iter().any(Change::is_reload) {
            next.rejected.take_if(|_| !next.layers.file.has_same_text(&self.state.layers.file));
        }
        Ok(Proposal { receipt, next: Some(next), policy, required })
    }

    fn resolve(&self, draft: &mut Draft<'_>, changes: &[Change]) -> Result<Arc<Policy>> {
        if draft.layers.resolves_like(&self.state.layers) {
            draft.layers.check_capacities(&self.policy)?;
            return Ok(self.policy.clone());
        }
        let checked = draft.resolve(&self.state.layers, &self.policy).and_then(|policy| {
            let policy = draft.host.complete(Arc::new(policy));
            if changes.iter().any(Change::is_reload) {
                presence::check_required(&policy, draft.host)?;
                let file = &draft.layers.file.policy;
                presence::check_for_typos(&self.state.layers, file, draft.host)?;
            }
            let running = (&self.state.layers, &*self.policy);
            review::check_allow_lists(running, (&draft.layers, &policy))?;
            review::check_against_host(draft, (&self.policy, &policy), &self.view.attached)?;
            Ok(policy)
        });
        match checked {
            Err(cause) if changes.iter().any(Change::reads_the_file) => {
                Err(config::locate(&draft.layers.file, cause))
            }
            checked => checked,
        }
    }
}
