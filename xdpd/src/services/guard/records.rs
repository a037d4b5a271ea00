//! Keeps each attack's [`Record`] in a file of its own, and erases it when its time is up.
//!
//! The files hold packets, so only the daemon's user may read them, and no backup has them.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::Notify;
use xdpd_abi::sampling::Sampled;
use xdpd_guard::Sample;
use xdpd_policy::error::{Context, Result};
use xdpd_proto::v1::{AttackReport, Status};

use super::attack::Attack;
use super::journal::MAX_ATTACKS;
use super::record::Record;
use crate::engine::Snapshot;
use crate::logging::note_problem;
use crate::services::supervisor::Service;

const MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
const PRUNING_PAUSE: Duration = Duration::from_secs(3600);
/// A running attack's file is written again after a quarter of its age, within these bounds.
const MIN_SAVING_PAUSE: Duration = Duration::from_secs(1);
const MAX_SAVING_PAUSE: Duration = Duration::from_secs(60);

/// A record that is still being added to, or has not been saved yet.
struct Open {
    record: Record,
    opened_at: Instant,
    saved_at: Instant,
    has_changed: bool,
    is_over: bool,
}

impl Open {
    fn is_due(&self) -> bool {
        let pause = (self.opened_at.elapsed() / 4).clamp(MIN_SAVING_PAUSE, MAX_SAVING_PAUSE);
        self.is_over || self.has_changed && self.saved_at.elapsed() >= pause
    }
}

pub struct Records {
    folder: PathBuf,
    open: Mutex<BTreeMap<u64, Open>>,
    is_due: Notify,
    /// Why the latest save failed. Whoever writes or removes a file holds this lock.
    saving: Mutex<Option<String>>,
}

impl Service for Records {
    const NAME: &str = "attack-records";

    async fn run(self: Arc<Self>) -> Result<()> {
        loop {
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.save(Open::is_due))
                .await
                .context("cannot save")?;
            let _ = tokio::time::timeout(PRUNING_PAUSE, self.is_due.notified()).await;
        }
    }

    fn add_to_status(&self, _: &Snapshot, status: &mut Status) {
        status.notes.extend(self.saving.try_lock().and_then(|problem| problem.clone()));
    }
}

impl Records {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, open: Mutex::default(), is_due: Notify::new(), saving: Mutex::default() }
    }

    fn file(&self, id: u64) -> PathBuf {
        self.folder.join(id.to_string())
    }

    /// An attack whose file is gone or damaged has an empty record. Blocks.
    fn read(&self, attack: &Attack) -> Record {
        let file = fs::read(self.file(attack.id)).unwrap_or_default();
        Record::decode(&file, attack).unwrap_or_else(|| Record::new(attack))
    }

    fn opened(record: Record) -> Open {
        let now = Instant::now();
        Open { record, opened_at: now, saved_at: now, has_changed: false, is_over: false }
    }

    /// Goes on with the record of an attack that an earlier daemon has left open. Blocks.
    pub fn resume(&self, attack: &Attack) {
        let record = self.read(attack);
        self.open.lock().insert(attack.id, Self::opened(record));
    }

    /// Adds an attack's latest step, with the samples of its flood. This never waits for the disk.
    pub fn note(&self, attack: &Attack, flood: &[(Sample, &Sampled)]) {
        let mut all = self.open.lock();
        let open = all.entry(attack.id).or_insert_with(|| {
            Self::opened(Record::new(&Attack { volume: Default::default(), ..attack.clone() }))
        });
        open.has_changed |= open.record.note(attack, flood);
        open.is_over = attack.is_over;
        if open.is_due() {
            self.is_due.notify_one();
        }
    }

    /// Blocks.
    pub fn report(&self, attack: &Attack, with_packets: bool) -> AttackReport {
        let open = self.open.lock().get(&attack.id).map(|open| open.record.clone());
        open.unwrap_or_else(|| self.read(attack)).into_report(attack, with_packets)
    }

    /// Writes all that is not on the disk yet. Blocks.
    pub fn save_all(&self) {
        self.save(|open| open.has_changed);
    }

    fn save(&self, is_due: impl Fn(&Open) -> bool) {
        let mut problem = self.saving.lock();
        let due = self
            .open
            .lock()
            .iter()
            .filter(|(_, open)| is_due(open))
            .map(|(&id, _)| id)
            .collect_vec();
        let written = due.into_iter().map(|id| self.write(id)).collect_vec();
        let failure = written.into_iter().chain([self.prune()]).find_map(io::Result::err);
        let folder = self.folder.display();
        note_problem(
            &mut problem,
            failure.map(|cause| format!("cannot keep the records of attacks in {folder}: {cause}")),
        );
    }

    /// Replaces the file in one step. A record that is over is then dropped from memory, even if the
    /// disk is full.
    fn write(&self, id: u64) -> io::Result<()> {
        let take = |open: &mut Open| {
            (open.saved_at, open.has_changed) = (Instant::now(), false);
            (open.record.clone(), open.is_over)
        };
        let Some((record, is_over)) = self.open.lock().get_mut(&id).map(take) else {
            return Ok(());
        };
        let draft = self.folder.join("new");
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(&record.encode())?;
            fs::rename(&draft, self.file(id))
        };
        let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
        if is_over {
            self.open.lock().remove(&id);
        }
        written
    }

    /// Erases the files that are too old, and the oldest beyond the number of attacks in the log.
    fn prune(&self) -> io::Result<()> {
        let entries = match fs::read_dir(&self.folder) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries?,
        };
        let files: Vec<_> = entries
            .map(|entry| entry.and_then(|file| Ok((file.metadata()?.modified()?, file.path()))))
            .try_collect()?;
        for (newer, (written_at, file)) in files.into_iter().sorted().rev().enumerate() {
            if newer >= MAX_ATTACKS || written_at.elapsed().is_ok_and(|age| age > MAX_AGE) {
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn files_are_erased_by_age_and_by_number() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::new(folder.path().into());
        let add = |id: u64, age: Duration| {
            File::create(records.file(id)).unwrap().set_modified(SystemTime::now() - age).unwrap()
        };
        add(1, MAX_AGE + Duration::from_secs(60));
        add(2, MAX_AGE - Duration::from_secs(60));
        records.save_all();
        assert_eq!([1, 2].map(|id| records.file(id).exists()), [false, true]);
        (3..3 + MAX_ATTACKS as u64).for_each(|id| add(id, Duration::ZERO));
        records.save_all();
        assert_eq!([2, 3].map(|id| records.file(id).exists()), [false, true]);
    }
}
