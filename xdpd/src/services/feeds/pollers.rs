//! Polls each feed and CrowdSec server when it is due, on its own thread, and reports its status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use itertools::izip;
use parking_lot::Mutex;
use tracing::{info, warn};
use xdpd_policy::error::{Result, bail, one_line};
use xdpd_policy::{Layers, Name, Time};
use xdpd_proto::v1;

use super::crowdsec::Bouncer;
use super::first_lists;
use super::progress::{Failure, Progress};
use super::source::{Kind, Source, sources};
use crate::engine::{Change, Handle, Receipt, Request, Snapshot};
use crate::services::supervisor::{Service, on_thread};
use crate::threads;

const TICK: Duration = Duration::from_millis(100);
/// How often to fetch all decisions, since the stream skips those written while it answers.
const RESYNC: Duration = Duration::from_secs(900);
/// This many new decisions in one answer mean that an import is under way.
const IMPORT_SIZE: u64 = 1000;
/// How long xdpd avoids the stream during an import, which keeps writing after its last decision
/// shows. In CrowdSec 1.4 any other write can fail the import, and each stream poll writes.
const IMPORT_SECONDS: i64 = 15;

#[derive(Default)]
struct Poller {
    /// Held during a poll.
    turn: Mutex<()>,
    progress: Mutex<Progress>,
    /// Set while the poller fetches for a config that is not in force yet.
    is_for_next_config: AtomicBool,
}

impl Poller {
    fn is_due(&self, source: &Source) -> bool {
        let now = Time::now();
        source.next_try(&self.progress.lock(), now) <= now
    }

    /// Polls the source once. The caller must hold `turn`. Blocks.
    fn ask(&self, engine: &Handle, source: &Source, dry_run: bool) -> Result<Receipt, Failure> {
        let (Source { set, config, .. }, mut progress) = (source, self.progress.lock().clone());
        let keep = |progress: &Progress| {
            if !dry_run {
                self.keep(engine, source, progress);
            }
        };
        // Store the attempt first, so that a daemon in a crash loop does not poll too often.
        progress.begin(source.settings, Time::now());
        keep(&progress);
        let is_importing = progress.import_ends_at.is_some_and(|end| Time::now() < end);
        let wants_all =
            is_importing || progress.synced_at.is_none_or(|at| at.until(Time::now()) > RESYNC);
        let outcome = match &source.kind {
            Kind::Feed(_) => source.refresh(engine, &mut progress.copy, dry_run),
            // Skip the poll in a dry run: it would advance the server's position in the stream.
            Kind::Crowdsec(_) if dry_run => Ok(Receipt::default()),
            Kind::Crowdsec(settings) => Bouncer { set, config, settings }.poll(engine, wants_all),
        };
        if !dry_run {
            log(source, &outcome, progress.problem.as_deref());
        }
        match &outcome {
            Ok(receipt) => {
                progress.succeed(Time::now());
                if receipt.added >= IMPORT_SIZE {
                    progress.import_ends_at = Some(Time::now().after_seconds(IMPORT_SECONDS));
                    progress.synced_at = None;
                } else if wants_all {
                    progress.synced_at = progress.tried_at;
                }
            }
            Err(failure) => progress.fail(failure, Time::now()),
        }
        keep(&progress);
        outcome
    }

    fn keep(&self, engine: &Handle, source: &Source, progress: &Progress) {
        self.progress.lock().clone_from(progress);
        if source.holder.is_a_feed() {
            let (key, progress) = (source.key(), progress.clone());
            // Ignore an error: the engine reports disk problems in `xdpctl status` by itself.
            let _ =
                engine.call_blocking(move |engine| engine.store().save_bookmark(&key, &progress));
        }
    }
}

fn log(source: &Source, outcome: &Result<Receipt, Failure>, last_problem: Option<&str>) {
    let title = source.title();
    match outcome {
        Ok(Receipt { added, removed, warnings, .. }) => {
            if added + removed > 0 || last_problem.is_some() {
                info!("{title} added {added} entries and removed {removed}");
            }
            warnings.iter().for_each(|warning| warn!("{title}: {}", one_line(warning)));
        }
        Err(failure) if last_problem == Some(&failure.cause) => {}
        Err(failure) => warn!("{}", problem(source, &failure.cause)),
    }
}

fn problem(source: &Source, cause: &str) -> String {
    format!("{} has failed, and what it gave before stays: {}", source.title(), one_line(cause))
}

pub struct Feeds {
    engine: Handle,
    all: Mutex<BTreeMap<String, Arc<Poller>>>,
}

impl Service for Feeds {
    const NAME: &str = "feeds";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        let mut configs = snapshot.state.layers.sets.values().filter_map(|set| set.config.as_ref());
        configs.any(|config| !config.feeds.urls.is_empty() || config.crowdsec.is_some())
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        on_thread(self, Self::schedule).await
    }

    fn add_to_status(&self, snapshot: &Snapshot, status: &mut v1::Status) {
        let v1::Status { feeds, problems, .. } = status;
        let sets = &snapshot.state.layers.sets;
        let describe = |source: Source| {
            let poller = self.all.lock().get(&source.key()).cloned();
            let progress = poller.map(|poller| poller.progress.lock().clone()).unwrap_or_default();
            problems.extend(progress.problem.iter().map(|cause| problem(&source, cause)));
            v1::Feed {
                set: source.set.to_string(),
                holder: source.holder.shown().into(),
                url: source.url().shown(),
                entries: sets[&source.set].held_by(&source.holder).len() as u64,
                last_success_at: progress.succeeded_at.map(|time| time.to_string()),
                next_try_at: source.next_try(&progress, Time::now()).to_string(),
                failures: progress.failures,
                problem: progress.problem,
            }
        };
        *feeds = sources(&snapshot.state.layers).into_iter().map(describe).collect();
        let is_failing =
            |name: &str| feeds.iter().any(|feed| feed.set == name && feed.problem.is_some());
        let waiting = sets.iter().filter(|(name, set)| is_failing(name) && set.has_a_former_feed());
        problems.extend(waiting.map(|(name, _)| {
            format!("set {name} keeps a former URL's list until each of its URLs has given one")
        }));
    }
}

impl Feeds {
    /// Reads each feed's stored progress. Blocks.
    pub fn open(engine: &Handle) -> Self {
        let pollers = Self { engine: engine.clone(), all: Mutex::default() };
        for source in sources(&engine.snapshot().state.layers) {
            pollers.poller(&source);
        }
        pollers
    }

    /// Returns a source's poller, and creates it from the stored progress if needed. Blocks.
    fn poller(&self, source: &Source) -> Arc<Poller> {
        if let Some(poller) = self.all.lock().get(&source.key()) {
            return poller.clone();
        }
        let key = source.key();
        let stored = self.engine.call_blocking(move |engine| Ok(engine.store().bookmark(&key)));
        let mut progress: Progress = stored.ok().flatten().unwrap_or_default();
        let snapshot = self.engine.snapshot();
        let set = snapshot.state.layers.sets.get(&source.set);
        if !set.is_some_and(|set| set.runtime.contains_key(&source.holder)) {
            progress.retry_soon();
        }
        let poller = Poller { progress: Mutex::new(progress), ..Poller::default() };
        self.all.lock().entry(source.key()).or_insert(Arc::new(poller)).clone()
    }

    /// Starts each poll when it is due. Blocks until the config has no source left.
    fn schedule(&self) -> Result<()> {
        loop {
            let (file, sources) = {
                let snapshot = self.engine.snapshot();
                (snapshot.state.layers.file.clone(), sources(&snapshot.state.layers))
            };
            let is_gone = |key: &String, poller: &mut Arc<Poller>| {
                !poller.is_for_next_config.load(SeqCst)
                    && !sources.iter().any(|source| source.key() == *key)
            };
            for (key, _) in self.all.lock().extract_if(.., is_gone) {
                self.engine.post(move |engine| drop(engine.store().forget_bookmark(&key)));
            }
            if sources.is_empty() {
                return Ok(());
            }
            let pollers: Vec<_> =
                sources.into_iter().map(|source| (self.poller(&source), source)).collect();
            while Arc::ptr_eq(&file, &self.engine.snapshot().state.layers.file) {
                pollers.iter().for_each(|(poller, source)| self.start_if_due(poller, source));
                thread::sleep(TICK);
            }
        }
    }

    fn start_if_due(&self, poller: &Arc<Poller>, source: &Source) {
        let is_busy = poller.turn.is_locked();
        if is_busy || !poller.is_due(source) {
            return;
        }
        let (engine, poller, source) = (self.engine.clone(), poller.clone(), source.clone());
        // If no thread can be started, the next tick tries again.
        drop(threads::spawn("poller", move || {
            let _turn = poller.turn.lock();
            if poller.is_due(&source) {
                let _ = poller.ask(&engine, &source, false);
            }
        }));
    }

    /// Polls all of a set's sources now, and adds the results to `receipt`. Blocks.
    pub fn refresh(&self, set: &Name, dry_run: bool, receipt: &mut Receipt) -> Result<()> {
        let (all, mut problems) = (sources(&self.engine.snapshot().state.layers), Vec::new());
        for source in all.iter().filter(|source| source.set == *set) {
            let poller = self.poller(source);
            let _turn = poller.turn.lock();
            poller.progress.lock().synced_at.take_if(|_| !dry_run);
            match poller.ask(&self.engine, source, dry_run) {
                Ok(own) => {
                    receipt.changed |= own.changed;
                    receipt.added += own.added;
                    receipt.removed += own.removed;
                    let titled = |warning| format!("{}: {warning}", source.title());
                    receipt.warnings.extend(own.warnings.iter().map(titled));
                    receipt.revision = self.engine.snapshot().state.revision;
                }
                Err(failure) => problems.push(problem(source, &failure.cause)),
            }
        }
        if !problems.is_empty() {
            bail!(Refused, "{}", problems.join(". "));
        }
        Ok(())
    }

    /// Fetches the allow lists that a config needs, and puts it in force along with them. Blocks.
    pub fn fetch_and_reload(&self, config: Layers, mut request: Request) -> Result<Receipt> {
        let missing = first_lists::missing(&self.engine.snapshot().state.layers, &config);
        request.changes.push(Change::Reload(config));
        let pollers: Vec<_> = missing.iter().map(|source| self.poller(source)).collect();
        pollers.iter().for_each(|poller| poller.is_for_next_config.store(true, SeqCst));
        let outcome = self.fetch_and_apply(&missing, &pollers, request);
        pollers.iter().for_each(|poller| poller.is_for_next_config.store(false, SeqCst));
        outcome
    }

    fn fetch_and_apply(
        &self,
        missing: &[Source],
        pollers: &[Arc<Poller>],
        mut request: Request,
    ) -> Result<Receipt> {
        // Hold each poller's lock, so that nobody polls again for a list that was just fetched.
        let _turns: Vec<_> = pollers.iter().map(|poller| poller.turn.lock()).collect();
        let mut progresses = Vec::new();
        for source in missing {
            let mut progress = Progress::default();
            let fetched = first_lists::fetch(source, &mut progress)?;
            request.changes.push(fetched.change);
            request.warnings.extend(fetched.warnings);
            progresses.push(progress);
        }
        let dry_run = request.dry_run;
        let receipt = self.engine.transact_in_bulk(request, |_, _| Ok(()))?;
        for (poller, source, progress) in izip!(pollers, missing, &progresses) {
            if !dry_run {
                poller.keep(&self.engine, source, progress);
            }
        }
        Ok(receipt)
    }
}
