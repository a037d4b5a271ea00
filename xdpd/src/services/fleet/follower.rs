//! Keeps this host in step with the fleet: lists the records, watches them, and puts them in force.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use etcdrs::client::WatchEvent;
use etcdrs::{Record, Revision, WatchError, WatchErrorKind};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};
use tracing::warn;
use xdpd_policy::error::{Result, bail, one_line};
use xdpd_policy::{Fleet, Holder, Rule};

use super::etcd::{Etcd, SHORT_TIMEOUT, failure, host_name, read_cluster};
use super::link::{self, Link, MAX_NAMED};
use super::mirror::{Mirror, Retained};
use super::presence;
use super::records::Cluster;
use crate::engine::{Change, Engine, Handle, Request};
use crate::services::edits;

const EVENTS_AT_ONCE: usize = 8192;
/// How often to check that the member has a leader, and that the watch has missed nothing.
const CHECK: Duration = Duration::from_secs(1);
/// How often the records that this host has refused are tried again.
const RETRY: Duration = Duration::from_secs(10);
const BOOKMARK: &str = "fleet";

/// The cluster and the revision that the stored entries and rules come from.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bookmark {
    cluster: String,
    pub revision: i64,
}

impl Bookmark {
    /// Returns the stored bookmark, or an empty one. Blocks.
    pub fn read(engine: &Handle) -> Self {
        let stored = engine.call_blocking(|engine| Ok(engine.store().bookmark(BOOKMARK)));
        stored.ok().flatten().unwrap_or_default()
    }
}

/// The mirror's position in the cluster's history.
#[derive(Default)]
struct Position {
    cluster: Cluster,
    /// The revision of the latest change by an xdpd.
    revision: i64,
    /// The revision to resume the watch at. Zero if the records have to be listed again.
    resume_at: i64,
    /// The revision of the latest event that the mirror has taken.
    latest_event: i64,
}

pub struct Follower {
    engine: Handle,
    link: watch::Sender<Link>,
    bookmark: Bookmark,
    saved: Bookmark,
    mirror: Mirror,
    position: Position,
    /// `Some` while this host keeps entries or rules that its cluster has lost.
    retained: Option<Retained>,
    /// Why this host has refused the records of a set or a rule.
    refusals: BTreeMap<String, String>,
    /// The number of failed connections since one last worked, and when the first failed.
    failures: Option<(usize, Instant)>,
}

impl Follower {
    pub fn new(engine: Handle, link: watch::Sender<Link>) -> Self {
        let bookmark = block_in_place(|| Bookmark::read(&engine));
        Self {
            engine,
            link,
            saved: bookmark.clone(),
            bookmark,
            mirror: Mirror::default(),
            position: Position::default(),
            retained: None,
            refusals: BTreeMap::new(),
            failures: None,
        }
    }

    /// Follows the cluster through one member, and moves on to the next after a failure.
    pub async fn run(mut self, settings: &Fleet) {
        let members = settings.endpoints.len();
        for url in settings.endpoints.iter().cycle().skip(fastrand::usize(..members.max(1))) {
            let (engine, link) = (self.engine.clone(), self.link.clone());
            let Err(cause) = match Etcd::connect(settings, url).await {
                Ok(etcd) => tokio::select! {
                    ended = self.follow(&etcd) => ended,
                    never = presence::keep_up(&etcd, &engine, &link) => match never {},
                    () = until_renamed(&etcd, settings) => continue,
                },
                Err(cause) => Err(cause),
            };
            self.link.send_modify(|link| link.etcd = None);
            let (count, since) = self.failures.get_or_insert((0, Instant::now()));
            *count += 1;
            // Report an outage only after several failures: losing one member is normal.
            if *count > members + 1 || *count > 2 && since.elapsed() > SHORT_TIMEOUT {
                link::lose(&self.link, &format!("{}: {cause}", url.origin()));
                sleep(Duration::from_millis(fastrand::u64(250..1000))).await;
            }
        }
    }

    async fn follow(&mut self, etcd: &Etcd) -> Result<Infallible> {
        loop {
            let (cluster, revision) = self.identify(etcd).await?;
            let own = &self.position;
            let can_resume =
                own.cluster == cluster && own.revision <= revision && own.resume_at > 0;
            if !can_resume {
                self.list(etcd).await?;
            }
            self.watch(etcd).await?;
            self.position.resume_at = 0;
        }
    }

    /// Returns the cluster's record. If there is none, or its revision went back, writes a new id.
    async fn identify(&self, etcd: &Etcd) -> Result<(Cluster, i64)> {
        loop {
            let Bookmark { cluster: known, revision: seen } = &self.bookmark;
            match etcd.cluster().await? {
                Some(found) if found.0.id != *known || found.1 >= *seen => return Ok(found),
                found => {
                    let found = found.map(|found| found.0);
                    etcd.change_cluster(|now| (now == found || now.is_none()).then(Cluster::fresh))
                        .await?;
                }
            }
        }
    }

    async fn list(&mut self, etcd: &Etcd) -> Result<()> {
        let (mut mirror, mut cluster, key) = (Mirror::default(), None, etcd.keys.cluster());
        let take = |record: Record| match record.key() == key.as_bytes() {
            true => cluster = Some(record),
            false => mirror.take(&etcd.keys, record.key(), Some(contents(&record))),
        };
        let listed_at = etcd.list(etcd.keys.policy(), take).await?;
        let Some(record) = cluster else { bail!(Failed, "the records were deleted just now") };
        let (cluster, revision) =
            (read_cluster(record.value())?, record.metadata().modified_revision.get());
        let known = &self.bookmark.cluster;
        let is_another = cluster.id != *known && !cluster.replaces.contains(known);
        let is_as_before = self.position.cluster.id == cluster.id;
        let keep = || Retained::of(&self.engine.snapshot().state.layers);
        self.retained =
            is_another.then(|| self.retained.take().filter(|_| is_as_before).unwrap_or_else(keep));
        let resume_at = listed_at + 1;
        self.position = Position { cluster, revision, resume_at, latest_event: listed_at };
        self.mirror = mirror;
        Ok(())
    }

    /// Applies the cluster's changes as they come. Returns when the records must be listed again.
    async fn watch(&mut self, etcd: &Etcd) -> Result<()> {
        let Some(start) = Revision::new(self.position.resume_at) else { return Ok(()) };
        let watcher = etcd.client.watch().prefix(etcd.keys.policy()).start_revision(start).start();
        let mut events = watcher.ready_chunks(EVENTS_AT_ONCE);
        let (mut file, mut applied_all_at) = (self.file(), Instant::now());
        self.apply(true).await;
        // After an outage, count as connected only at the first check or event. Otherwise a watch
        // that always fails at once would look like a working connection.
        self.link.send_modify(|link| link.etcd = Some(etcd.clone()));
        if self.link.borrow().outage.is_none() {
            link::connect(&self.link, etcd);
        }
        let mut checks = interval_at(Instant::now() + CHECK, CHECK);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut behind_since = None;
        loop {
            tokio::select! {
                biased;
                batch = events.next() => {
                    let Some(batch) = batch else { bail!(Failed, "the watch has ended") };
                    if !block_in_place(|| self.take(etcd, batch))? {
                        return Ok(());
                    }
                    self.apply(false).await;
                    behind_since = None;
                    self.note_success(etcd);
                }
                _ = checks.tick() => {
                    let (found, own) = (etcd.cluster().await?, &self.position);
                    match found.filter(|(cluster, _)| *cluster == own.cluster) {
                        Some((_, revision)) if revision == own.revision => behind_since = None,
                        Some(_) if behind_since.get_or_insert_with(Instant::now).elapsed() < SHORT_TIMEOUT => {}
                        Some(_) => bail!(Failed, "the watch has fallen behind"),
                        None => return Ok(()),
                    }
                    self.note_success(etcd);
                    let has_doubts = self.retained.is_some() || !self.refusals.is_empty();
                    if !Arc::ptr_eq(&file, &self.file()) || has_doubts && applied_all_at.elapsed() > RETRY {
                        (file, applied_all_at) = (self.file(), Instant::now());
                        self.apply(true).await;
                    }
                    self.save_bookmark();
                }
            }
        }
    }

    fn note_success(&mut self, etcd: &Etcd) {
        self.failures = None;
        if !self.link.borrow().is_connected {
            link::connect(&self.link, etcd);
        }
    }

    fn file(&self) -> Arc<xdpd_policy::FileLayer> {
        self.engine.snapshot().state.layers.file.clone()
    }

    /// Adds events to the mirror. Returns false if the records must be listed again. The cluster's
    /// key sorts first, so a deletion of all keys is noticed before any ban is lifted.
    fn take(&mut self, etcd: &Etcd, batch: Vec<Result<WatchEvent, WatchError>>) -> Result<bool> {
        let (position, cluster_key) = (&mut self.position, etcd.keys.cluster());
        for event in batch {
            let (key, value, metadata) = match &event {
                Ok(WatchEvent::Put { record, .. }) => {
                    (record.key(), Some(contents(record)), record.metadata())
                }
                Ok(WatchEvent::Delete { key, .. }) => (key.key(), None, key.metadata()),
                Ok(WatchEvent::Progress { .. }) => continue,
                Err(cause) if cause.kind() == WatchErrorKind::Compacted => return Ok(false),
                Err(_) => return event.map(|_| false).map_err(failure),
            };
            // Resume at this revision, not after it: its other events may be in a lost batch.
            position.resume_at = metadata.modified_revision.get();
            position.latest_event = position.resume_at;
            if key != cluster_key.as_bytes() {
                self.mirror.take(&etcd.keys, key, value);
            } else if value.is_some_and(|value| {
                read_cluster(value.0).is_ok_and(|found| found == position.cluster)
            }) {
                position.revision = position.resume_at;
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Puts the mirror's changes in force, or with `is_all` everything in the mirror.
    async fn apply(&mut self, is_all: bool) {
        let Position { cluster, revision, .. } = &self.position;
        let (id, revision, now) = (cluster.id.clone(), *revision, self.engine.snapshot());
        let layers = &now.state.layers;
        if is_all {
            self.retained
                .take_if(|retained| !block_in_place(|| self.mirror.lacks_some_of(retained)));
            if self.retained.is_none() && self.bookmark.cluster != id {
                // Save the bookmark first, so that no entry is stored without its cluster's id.
                self.bookmark = Bookmark { cluster: id, revision: 0 };
                self.save_bookmark();
            }
            block_in_place(|| self.mirror.touch_all(layers));
            self.refusals.clear();
        }
        let nothing = Retained::default();
        let retained = self.retained.as_ref().unwrap_or(&nothing);
        let rules = std::mem::take(&mut self.mirror.has_new_rules)
            .then(|| self.mirror.rules(layers, retained));
        for (set, edits, mut refusal) in block_in_place(|| self.mirror.edits(layers, retained)) {
            for request in edits::requests(&set, Holder::fleet(), edits) {
                let error = self.engine.transact(request).await.err();
                refusal = error.map(|cause| cause.message).or(refusal);
            }
            self.refusals.extend(refusal.map(|cause| (format!("set {set}"), cause)));
        }
        if let Some(rules) = rules {
            self.apply_rules(rules, &layers.fleet).await;
        }
        if self.retained.is_none() {
            self.bookmark.revision = revision;
        }
        self.publish(revision, &now.policy.left_out);
    }

    /// Puts the rules in force. If the engine refuses them together, adds the new ones one by one.
    async fn apply_rules(&mut self, wanted: Vec<Arc<Rule>>, held: &[Arc<Rule>]) {
        let give = |rules: Vec<_>| {
            self.engine.transact(Request::automatic(Change::FleetRules(rules.into())))
        };
        self.refusals.retain(|what, _| !what.starts_with("rule"));
        if wanted == held || give(wanted.clone()).await.is_ok() {
            return;
        }
        let mut is_in: Vec<bool> = wanted.iter().map(|rule| held.contains(rule)).collect();
        let chosen = |is_in: &[bool]| {
            wanted.iter().zip(is_in).filter(|pair| *pair.1).map(|pair| pair.0.clone()).collect()
        };
        if let Err(cause) = give(chosen(&is_in)).await {
            self.refusals.insert("rules".into(), cause.message);
        }
        for (position, rule) in wanted.iter().enumerate().filter(|(_, rule)| !held.contains(rule)) {
            is_in[position] = true;
            if let Err(cause) = give(chosen(&is_in)).await {
                is_in[position] = false;
                self.refusals.insert(format!("rule {}", rule.name), cause.message);
            }
        }
    }

    /// Updates the link, and logs new problems. `left_out` is the previous `Policy::left_out`.
    fn publish(&self, revision: i64, left_out: &[String]) {
        let refusals = self.refusals.iter().map(|(what, cause)| format!("{what}: {cause}"));
        let mut unapplied: Vec<_> =
            refusals.chain(self.mirror.unreadable.values().cloned()).take(MAX_NAMED).collect();
        let more = self.refusals.len() + self.mirror.unreadable.len() - unapplied.len();
        unapplied.extend((more > 0).then(|| format!("{more} more")));
        let policy = self.engine.snapshot().policy.clone();
        self.link.send_modify(|link| {
            let causes = unapplied.iter().chain(policy.left_out.iter().take(MAX_NAMED));
            let is_new = |cause: &&_| !link.unapplied.contains(cause) && !left_out.contains(cause);
            for cause in causes.filter(is_new) {
                warn!("fleet: not in force here: {}", one_line(cause));
            }
            if self.retained.is_some() && link.lost_cluster.is_none() {
                warn!("{}", link::LOSS);
            }
            link.lost_cluster = self.retained.as_ref().map(|_| self.bookmark.cluster.clone());
            (link.revision, link.unapplied) = (revision, unapplied);
            link.latest_event = self.position.latest_event;
        });
    }

    fn save_bookmark(&mut self) {
        if self.bookmark != self.saved {
            let bookmark = self.bookmark.clone();
            let save = move |engine: &mut Engine| engine.store().save_bookmark(BOOKMARK, &bookmark);
            if block_in_place(|| self.engine.call_blocking(save)).is_ok() {
                self.saved.clone_from(&self.bookmark);
            }
        }
    }
}

/// Returns when the host's name changes, as DHCP or cloud-init may do after xdpd has started.
async fn until_renamed(etcd: &Etcd, settings: &Fleet) {
    while host_name(settings) == etcd.host {
        sleep(CHECK).await;
    }
}

fn contents(record: &Record) -> (&[u8], i64) {
    (record.value(), record.metadata().create_revision.get())
}
