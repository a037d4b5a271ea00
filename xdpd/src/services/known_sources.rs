//! Looks after the memory of sources: lets old entries fade, and keeps it across reboots.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use parking_lot::Mutex;
use xdpd_abi::sources::filter::ROTATION_SECONDS;
use xdpd_dataplane::Census;
use xdpd_lists::Prefix;
use xdpd_policy::error::{Context, Result};
use xdpd_proto::v1::Status;

use super::supervisor::{Service, on_thread};
use crate::engine::{Handle, Snapshot};
use crate::logging::note_problem;

const POLL: Duration = Duration::from_millis(250);
const ROTATION: Duration = Duration::from_secs(ROTATION_SECONDS);
/// The first save comes early, so that a crash soon after the start loses little.
const FIRST_SAVE: Duration = Duration::from_secs(10);
/// The file can have 37 MB, so it is not written often. A clean stop saves it too.
const SAVING_PAUSE: Duration = Duration::from_secs(600);
/// Counting reads the whole table, so a count is reused for this multiple of the time it took.
const CENSUS_REUSE: u32 = 50;

pub struct KnownSources {
    engine: Handle,
    /// Why the latest save failed. Whoever writes or removes the file holds this lock.
    saving: Mutex<Option<String>>,
    /// The latest count, and until when it may be reused.
    census: Mutex<Option<(Instant, Arc<Census>)>>,
}

impl Service for KnownSources {
    const NAME: &str = "known-sources";

    fn is_wanted(&self, snapshot: &Snapshot) -> bool {
        snapshot.view.sources.is_some()
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        on_thread(self, Self::maintain).await
    }

    fn add_to_status(&self, _: &Snapshot, status: &mut Status) {
        status.problems.extend(self.saving.try_lock().and_then(|problem| problem.clone()));
    }
}

impl KnownSources {
    pub fn new(engine: &Handle) -> Self {
        Self { engine: engine.clone(), saving: Mutex::default(), census: Mutex::default() }
    }

    fn maintain(&self) -> Result<()> {
        let (mut swept_at, mut copy) = (Instant::now(), 0);
        let mut save_at = Instant::now() + FIRST_SAVE;
        while let Some(sources) = self.engine.snapshot().view.sources.clone() {
            if swept_at.elapsed() >= ROTATION {
                sources.sweep(copy);
                (swept_at, copy) = (Instant::now(), 1 - copy);
            }
            if Instant::now() >= save_at {
                // A failure shows in the status.
                let _ = self.save();
                save_at = Instant::now() + SAVING_PAUSE;
            }
            thread::sleep(POLL);
        }
        // Nothing needs the visitors' addresses any more, so they are not kept.
        let mut problem = self.saving.lock();
        *problem = None;
        remove_file(self.engine.snapshot().view.sources_file())
    }

    /// Writes the file, if there is a memory of sources. Blocks.
    pub fn save(&self) -> Result<()> {
        let (mut problem, view) = (self.saving.lock(), self.engine.snapshot().view.clone());
        let saved =
            view.sources.as_ref().map_or(Ok(()), |sources| sources.save(view.sources_file()));
        note_problem(&mut problem, saved.as_ref().err().map(ToString::to_string));
        saved
    }

    /// Forgets one source, or all of them, on disk too. Returns how many were known. Blocks.
    pub fn forget(&self, address: Option<Prefix>) -> Result<u64> {
        let view = self.engine.snapshot().view.clone();
        let Some(sources) = &view.sources else { return Ok(0) };
        let count = address.map_or_else(|| sources.forget_all(), |one| sources.forget(one).into());
        self.census.lock().take();
        // If the disk is full, the old file would bring the source back after a reboot.
        self.save().or_else(|_| remove_file(view.sources_file()))?;
        Ok(count)
    }

    /// `None` if there is no memory of sources. Blocks.
    pub fn census(&self) -> Option<Arc<Census>> {
        let sources = self.engine.snapshot().view.sources.clone()?;
        let (mut latest, start) = (self.census.lock(), Instant::now());
        latest.take_if(|(valid_until, _)| *valid_until <= start);
        let count = || {
            let census = Arc::new(sources.census());
            (start + (start.elapsed() * CENSUS_REUSE).min(Duration::from_millis(500)), census)
        };
        Some(latest.get_or_insert_with(count).1.clone())
    }
}

pub fn remove_file(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context(format_args!("cannot remove {}", file.display())),
    }
}
