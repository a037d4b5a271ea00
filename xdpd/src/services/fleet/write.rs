//! Makes changes in etcd, and answers once this host has them in force.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};
use xdpd_lists::Prefix;
use xdpd_policy::error::{Kind, Result, bail, error, one_line};
use xdpd_policy::{Hold, Holder, Name, Rule, Set, Time, outlasts};

use super::etcd::{Etcd, KEYS_PER_TRANSACTION, LONG_TIMEOUT, Written};
use super::link::Link;
use super::records::{EntryRecord, RESTORED, RuleRecord, decode, encode};
use super::{Fleet, no_fleet};
use crate::engine::{Change, MAX_COVERS, Receipt, Request, short_list};

const TRANSACTIONS_AT_ONCE: usize = 16;
/// How long to retry, which is enough for the next member to take over.
const FAILOVER: Duration = Duration::from_secs(10);

impl Fleet {
    /// Runs `work` on the connection, and repeats it after a failure. All writes are idempotent.
    pub(super) async fn with_etcd<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn(Etcd) -> F,
    ) -> Result<T> {
        let (mut links, deadline) = (self.link.subscribe(), Instant::now() + FAILOVER);
        let was_out = links.borrow().outage.is_some();
        loop {
            let is_settled = |link: &Link| link.etcd.is_some() || was_out;
            let _ =
                timeout_at(deadline, async { links.wait_for(is_settled).await.map(drop) }).await;
            let Link { etcd, outage, .. } = links.borrow().clone();
            let Some(etcd) = etcd else {
                let cause = outage.unwrap_or("no member has answered".into());
                bail!(
                    Refused,
                    "the fleet cannot be reached: {cause}; to change this host alone, leave out --fleet"
                );
            };
            let outcome = tokio::select! {
                outcome = work(etcd.clone()) => outcome,
                _ = async { links.wait_for(|now| now.etcd.as_ref().is_none_or(|new| new.endpoint != etcd.endpoint)).await.map(drop) } => {
                    Err(error!(Failed, "the connection was lost"))
                }
            };
            match outcome {
                Err(cause) if cause.kind == Kind::Failed && Instant::now() < deadline => {
                    sleep(Duration::from_millis(100)).await
                }
                Err(cause) if cause.kind != Kind::Exists => return Err(cause.prefixed("etcd")),
                outcome => return outcome,
            }
        }
    }

    pub async fn write(&self, request: Request) -> Result<Receipt> {
        let (caller, what) = (request.caller.clone(), one_line(&short_list(&request.changes)));
        let outcome = self.try_write(request).await;
        match &outcome {
            Ok(receipt) => info!(%caller, changed = receipt.changed, "in the fleet: {what}"),
            Err(cause) => {
                warn!(%caller, "refused in the fleet: {what}: {}", one_line(&cause.message))
            }
        }
        outcome
    }

    async fn try_write(&self, request: Request) -> Result<Receipt> {
        let mut receipt = Receipt { warnings: request.warnings.clone(), ..Receipt::default() };
        self.review(&request, &mut receipt).await?;
        let mut all = Written::default();
        for change in &request.changes {
            let before = all.count;
            self.write_one(change, &mut all).await.map_err(|cause| match all.count {
                0 => cause,
                count => {
                    cause.prefixed(format!("only {count} records were written; repeat the command"))
                }
            })?;
            receipt.entries += if change.is_edit() { all.count - before } else { 0 };
            if let (Change::DeleteRule(name), true) = (change, all.count == before) {
                receipt.warnings.push(format!("the fleet has no rule {name}"));
            }
        }
        self.wait_until_applied(all, &mut receipt).await;
        self.note_covers(&request.changes, &mut receipt);
        Ok(receipt)
    }

    /// Runs this host's own checks on a request, before anything is written.
    async fn review(&self, request: &Request, receipt: &mut Receipt) -> Result<()> {
        let snapshot = self.engine.snapshot();
        let layers = &snapshot.state.layers;
        layers.file.fleet.as_ref().ok_or_else(no_fleet)?;
        if request.confirm_seconds > 0 || request.expected_revision.is_some() {
            bail!(
                Invalid,
                "a change to the fleet takes neither --confirm nor a revision; give it a --ttl"
            );
        }
        let (mut trial, mut rules) = (Vec::new(), layers.fleet.to_vec());
        for change in &request.changes {
            match change {
                Change::AddEntries { set: name, prefixes, hold, oversight, .. } => {
                    let widths = layers.sets.get(name).map(Set::widths).unwrap_or_default();
                    let check = |&prefix| widths.check_request(prefix, *oversight);
                    let checked = prefixes.iter().try_for_each(check);
                    checked.map_err(|cause| cause.prefixed(format!("set {name}")))?;
                    if let Some(set) = layers.sets.get(name) {
                        let is_excluded =
                            |&&prefix: &&_| set.exclusion(prefix, &layers.sets).is_some();
                        let excluded = prefixes.iter().filter(is_excluded).collect_vec();
                        let warning =
                            format!("on this host, set {name} excludes {}", short_list(&excluded));
                        receipt.warnings.extend((!excluded.is_empty()).then_some(warning));
                    }
                    let edits =
                        prefixes.iter().map(|&prefix| (prefix, Some(hold.clone()))).collect();
                    let holder = Holder::fleet().clone();
                    trial.push(Change::Follow { set: name.clone(), holder, edits });
                }
                Change::AddRule { before: Some(_), .. } => {
                    bail!(
                        Invalid,
                        "the fleet's rules decide in the order in which they were added; leave out --before"
                    )
                }
                Change::AddRule { rule, .. } => {
                    receipt.warnings.extend(rule.host_bit_warnings());
                    rules.retain(|other| other.name != rule.name);
                    let holder = Holder::fleet().clone();
                    rules.push(Arc::new(Rule { holder, ..Rule::clone(rule) }));
                }
                Change::DeleteRule(name) => rules.retain(|rule| rule.name != *name),
                _ => {}
            }
        }
        trial.extend((rules[..] != layers.fleet[..]).then(|| Change::FleetRules(rules.into())));
        if request.session.is_some() && !trial.is_empty() {
            let session = request.session;
            let trial = Request { changes: trial, session, dry_run: true, ..Request::default() };
            if let Ok(Receipt { cuts_off: Some(cause), .. }) = self.engine.transact(trial).await {
                bail!(CutsOff, "{cause}");
            }
        }
        Ok(())
    }

    async fn write_one(&self, change: &Change, all: &mut Written) -> Result<()> {
        match change {
            Change::AddEntries { set, holder, prefixes, hold, .. } => {
                let entries =
                    prefixes.iter().unique().map(|&prefix| (prefix, hold.clone())).collect_vec();
                self.put_entries(set, holder, &entries, all).await
            }
            Change::RemoveEntries { set, holders, prefixes } => {
                let prefixes = prefixes.iter().unique().copied().collect_vec();
                let by = holders.name.as_deref();
                let delete = |chunk: &[Prefix], etcd: Etcd| {
                    let key = |&prefix| etcd.keys.entry(set, prefix, by.unwrap_or(""));
                    let keys = chunk.iter().map(key).collect_vec();
                    async move { etcd.delete(&keys, by.is_none()).await }
                };
                self.in_chunks(&prefixes, delete, all).await
            }
            Change::AddRule { rule, .. } => self.put_rule(rule, all).await,
            Change::DeleteRule(name) => {
                let delete =
                    |etcd: Etcd| async move { etcd.delete(&[etcd.keys.rule(name)], false).await };
                self.with_etcd(delete).await.map(|written| all.add(written))
            }
            _ => bail!(Invalid, "the fleet has only entries and rules"),
        }
    }

    /// Writes `items` in several transactions. `all` counts those that succeed before any failure.
    async fn in_chunks<'a, T: Sync, F: Future<Output = Result<Written>>>(
        &self,
        items: &'a [T],
        write: impl Fn(&'a [T], Etcd) -> F,
        all: &mut Written,
    ) -> Result<()> {
        let (write, mut writes) = (&write, Vec::new());
        for chunk in items.chunks(KEYS_PER_TRANSACTION) {
            writes.push(self.with_etcd(move |etcd| write(chunk, etcd)));
        }
        let mut writes = stream::iter(writes).buffer_unordered(TRANSACTIONS_AT_ONCE);
        while let Some(written) = writes.try_next().await? {
            all.add(written);
        }
        Ok(())
    }

    /// Writes entries. As on a single host, adding an entry again can only extend its life.
    async fn put_entries(
        &self,
        set: &Name,
        by: &str,
        entries: &[(Prefix, Hold)],
        all: &mut Written,
    ) -> Result<()> {
        let put = |chunk: &[(Prefix, Hold)], etcd: Etcd| {
            let keys = chunk.iter().map(|entry| etcd.keys.entry(set, entry.0, by)).collect_vec();
            let holds = chunk.iter().map(|entry| entry.1.clone()).collect_vec();
            async move {
                let update = |position: usize, old: Option<&[u8]>| {
                    let old = old.and_then(|bytes| Some(decode::<EntryRecord>(bytes).ok()?.hold()));
                    let old = old.filter(|hold| outlasts(hold.expiry, Some(Time::now())));
                    let wanted = &holds[position];
                    let new = old.as_ref().map_or(wanted.clone(), |old| old.merged(wanted));
                    Ok((old.as_ref() != Some(&new))
                        .then(|| (encode(&EntryRecord::new(&etcd.host, &new)), new.expiry)))
                };
                etcd.upsert(&keys, &update).await
            }
        };
        self.in_chunks(entries, put, all).await
    }

    async fn put_rule(&self, rule: &Rule, all: &mut Written) -> Result<()> {
        let is_alike = |old: &Rule| {
            *old == Rule { expires_at: old.expires_at, holder: old.holder.clone(), ..rule.clone() }
        };
        let has_ended = |old: &Rule| !outlasts(old.expires_at, Some(Time::now()));
        let put = |etcd: Etcd| async move {
            let update = |_, old: Option<&[u8]>| {
                match old.map(|bytes| decode(bytes).map(|record: RuleRecord| record.rule)) {
                    Some(Ok(old))
                        if is_alike(&old) && !outlasts(rule.expires_at, old.expires_at) =>
                    {
                        return Ok(None);
                    }
                    Some(Ok(old)) if is_alike(&old) || has_ended(&old) => {}
                    Some(_) => {
                        let advice = "delete it with --fleet, or choose another name";
                        bail!(Exists, "the fleet has another rule named {}; {advice}", rule.name)
                    }
                    None => {}
                }
                let record = RuleRecord { host: etcd.host.clone(), rule: rule.clone() };
                Ok(Some((encode(&record), rule.expires_at)))
            };
            etcd.upsert(&[etcd.keys.rule(&rule.name)], &update).await
        };
        self.with_etcd(put).await.map(|written| all.add(written))
    }

    async fn wait_until_applied(&self, written: Written, receipt: &mut Receipt) {
        let mut links = self.link.subscribe();
        let has_arrived = |link: &Link| {
            link.revision >= written.revision && link.latest_event >= written.deleted_at
        };
        let arrival = async { links.wait_for(has_arrived).await.map(drop) };
        if timeout(LONG_TIMEOUT, arrival).await.is_err() {
            let warning = "the fleet has the change, but this host is still catching up";
            receipt.warnings.push(warning.into());
        }
        let snapshot = self.engine.snapshot();
        receipt.warnings.extend(links.borrow().problems(&snapshot.policy));
        (receipt.changed, receipt.revision) = (written.count > 0, snapshot.state.revision);
        receipt.condense();
    }

    fn note_covers(&self, changes: &[Change], receipt: &mut Receipt) {
        let snapshot = self.engine.snapshot();
        let sets = &snapshot.state.layers.sets;
        for change in changes {
            let Change::RemoveEntries { set: name, prefixes, .. } = change else { continue };
            let covers = prefixes.iter().filter_map(|&prefix| {
                let set = sets.get(name).filter(|set| set.exclusion(prefix, sets).is_none())?;
                let (entry, holder) =
                    set.container(prefix).map(|cover| (cover.prefix, cover.holder.shown()))?;
                Some(format!(
                    "on this host {prefix} is still in set {name}, by the entry {entry} of {holder}"
                ))
            });
            receipt.still_covered.extend(covers.take(MAX_COVERS));
        }
    }

    /// Ends the state in which hosts keep records that the cluster has lost, so that they follow it
    /// again. With `restores`, this host's copy is written to the cluster first.
    pub async fn settle(&self, caller: &str, restores: bool) -> Result<Receipt> {
        let (now, mut all) = (self.engine.snapshot(), Written::default());
        now.state.layers.file.fleet.as_ref().ok_or_else(no_fleet)?;
        let Some(lost) = self.link.borrow().lost_cluster.clone() else {
            bail!(
                Refused,
                "this host has nothing that its cluster lacks; see `xdpctl fleet status`"
            );
        };
        for (name, set) in now.state.layers.sets.iter().filter(|_| restores) {
            let held = set.held_by(Holder::fleet());
            let recorded =
                self.with_etcd(|etcd| async move { etcd.expiries_in(name).await }).await?;
            let is_missing = |(prefix, hold): &(Prefix, Hold)| {
                recorded.get(prefix).is_none_or(|&expiry| outlasts(hold.expiry, expiry))
            };
            let entries = held.singles().filter_map(|prefix| Some((prefix, held.hold(prefix)?)));
            let entries = tokio::task::block_in_place(|| entries.filter(is_missing).collect_vec());
            self.put_entries(name, RESTORED, &entries, &mut all).await?;
        }
        let mut receipt = Receipt { entries: all.count, ..Receipt::default() };
        for rule in now.state.layers.fleet.iter().filter(|_| restores) {
            self.put_rule(rule, &mut all).await?;
        }
        let lost = &lost;
        let mark = |etcd: Etcd| async move {
            etcd.change_cluster(|cluster| {
                let mut cluster = cluster.filter(|cluster| !cluster.replaces.contains(lost))?;
                cluster.replaces.push(lost.clone());
                Some(cluster)
            })
            .await
        };
        all.add(self.with_etcd(mark).await?);
        info!(%caller, "in the fleet: {}", if restores { "restore" } else { "forget" });
        self.wait_until_applied(all, &mut receipt).await;
        Ok(receipt)
    }
}
