//! Stores the events in a separate database, so that no ban is lost if that file is.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use rusqlite::{Connection, MAIN_DB, params};
use xdpd_lists::Prefix;
use xdpd_policy::Time;
use xdpd_policy::error::{Context, Result};

use super::events::{Event, Row};
use crate::logging::note_problem;
use crate::store::{self, StoreResult};

const FILE: &str = "history.db";
const VERSION: i32 = 1;
/// The disk space that the history leaves free for saving bans.
const SPARE_BYTES: u64 = 32 << 20;
const BYTES_PER_COMMIT: usize = 1 << 20;
const SCHEMA: &str = "
    BEGIN;
    -- One row: from when on no event is missing.
    CREATE TABLE horizon (since INTEGER NOT NULL) STRICT;
    CREATE TABLE events (
        at INTEGER NOT NULL, set_name TEXT NOT NULL, holder TEXT NOT NULL, kind TEXT NOT NULL,
        reason TEXT, added_at INTEGER, expires_at INTEGER, prefixes BLOB NOT NULL
    ) STRICT;
    CREATE INDEX events_by_time ON events (at);";

#[derive(Clone, Copy)]
pub struct Bounds {
    pub bytes: i64,
    pub seconds: i64,
}

impl Bounds {
    pub const DEFAULT: Self = Self { bytes: 64 << 20, seconds: 30 * 86_400 };
}

pub struct Log {
    dir: PathBuf,
    bounds: Bounds,
    db: Option<Connection>,
    /// Whether `append` has run, and so has tried to open the file.
    pub is_tried: bool,
    /// When the daemon started. A new database knows nothing from before then.
    started_at: Time,
    /// Just after the latest event that is known to be missing.
    lost_until: Time,
    pub lacks_room: bool,
    pub problem: Option<String>,
}

impl Log {
    /// Creates the log without opening its file yet.
    pub fn new(dir: &Path, bounds: Bounds, started_at: Time) -> Self {
        Self {
            dir: dir.into(),
            bounds,
            db: None,
            is_tried: false,
            started_at,
            lost_until: Time::from_millis(0),
            lacks_room: false,
            problem: None,
        }
    }

    /// Returns the time from which the history is complete.
    pub fn horizon(&self, now: Time) -> Time {
        let read =
            |db: &Connection| db.query_row("SELECT since FROM horizon", [], |row| row.get(0));
        let stored = self.db.as_ref().and_then(|db| read(db).ok());
        let stored = stored.map_or(self.started_at, Time::from_millis);
        stored.max(self.lost_until).max(now.after_seconds(-self.bounds.seconds))
    }

    /// Writes events. Any that cannot be written are lost, and the horizon moves past them.
    pub fn append(&mut self, rows: &[Row], now: Time) {
        let disk = statvfs(&self.dir).ok().filter(|disk| disk.blocks() > 0);
        self.lacks_room =
            disk.is_some_and(|disk| disk.blocks_available() * disk.fragment_size() < SPARE_BYTES);
        self.is_tried = true;
        let outcome = self.write(if self.lacks_room { &[] } else { rows }, now);
        if (self.lacks_room || outcome.is_err()) && !rows.is_empty() {
            self.lost_until = Time::from_millis(now.millis() + 1);
            let _ = self.trim(now);
        }
        let problem = outcome.err().filter(|_| !self.lacks_room).map(|cause| {
            let path = self.dir.join(FILE);
            format!("no history is kept: {}: {cause}; move the file away", path.display())
        });
        note_problem(&mut self.problem, problem);
    }

    fn write(&mut self, mut rows: &[Row], now: Time) -> StoreResult<()> {
        if self.problem.is_some() {
            self.db = None;
        }
        if self.db.is_none() && (!self.lacks_room || self.dir.join(FILE).exists()) {
            self.db = Some(self.open()?);
        }
        while let Some(db) = self.db.as_mut().filter(|_| !rows.is_empty()) {
            let (transaction, mut bytes) = (db.transaction()?, 0);
            while let Some((event, prefixes)) = rows.split_off_first() {
                let Event { at, set, holder, kind, reason, added_at, expires_at } = event;
                let [added_at, expires_at] =
                    [added_at, expires_at].map(|time| time.map(Time::millis));
                let (at, kind) = (at.millis(), kind.to_string());
                let row = params![at, set, holder, kind, reason, added_at, expires_at, prefixes];
                let sql = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
                transaction.prepare_cached(sql)?.execute(row)?;
                bytes += prefixes.len() + 256;
                if bytes > BYTES_PER_COMMIT {
                    break;
                }
            }
            transaction.commit()?;
            self.trim(now)?;
        }
        self.trim(now)
    }

    fn open(&self) -> StoreResult<Connection> {
        let path = self.dir.join(FILE);
        File::options().append(true).create(true).mode(0o600).open(&path)?;
        let db = Connection::open(path)?;
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        let version: i32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > VERSION {
            return Err("it comes from a newer xdpd".into());
        }
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;
             PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152",
        )?;
        if version == 0 {
            let since = self.started_at.max(self.lost_until).millis();
            db.execute_batch(&format!(
                "{SCHEMA} INSERT INTO horizon VALUES ({since}); PRAGMA user_version = {VERSION}; COMMIT"
            ))?;
        }
        Ok(db)
    }

    /// Deletes the oldest events until the rest are within the bounds.
    fn trim(&self, now: Time) -> StoreResult<()> {
        let Some(db) = &self.db else { return Ok(()) };
        let number =
            |sql| db.prepare_cached(sql)?.query_row([], |row| row.get::<_, Option<i64>>(0));
        let used = "SELECT (page_count - freelist_count) * page_size
                    FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let transaction = db.unchecked_transaction()?;
        let mut since = self.lost_until.millis();
        let old = self.horizon(now).millis();
        if db.prepare_cached("DELETE FROM events WHERE at < ?")?.execute([old])? > 0 {
            since = old;
        }
        while number(used)? > Some(self.bounds.bytes)
            && let Some(oldest) = number("SELECT min(at) FROM events")?
        {
            db.prepare_cached("DELETE FROM events WHERE at = ?")?.execute([oldest])?;
            since = oldest + 1;
        }
        db.prepare_cached("UPDATE horizon SET since = ?1 WHERE since < ?1")?.execute([since])?;
        Ok(transaction.commit()?)
    }

    /// Returns the events about an address, oldest first, each with its covering prefix, if any.
    pub fn about(&self, address: Prefix) -> StoreResult<Vec<(Event, Option<Prefix>)>> {
        let Some(db) = &self.db else { return Ok(Vec::new()) };
        let mut query = db.prepare("SELECT * FROM events ORDER BY rowid")?;
        let (mut rows, mut found) = (query.query([])?, Vec::new());
        while let Some(row) = rows.next()? {
            let mut packed = row.get_ref(7)?.as_blob()?;
            let of_all = packed.is_empty().then_some(None);
            let holding = std::iter::from_fn(|| Prefix::unpack(&mut packed))
                .filter(|prefix| prefix.contains(address));
            for prefix in holding.map(Some).chain(of_all) {
                let time =
                    |column| row.get(column).map(|millis: Option<_>| millis.map(Time::from_millis));
                let event = Event {
                    at: Time::from_millis(row.get(0)?),
                    set: row.get(1)?,
                    holder: row.get(2)?,
                    kind: row.get::<_, String>(3)?.parse()?,
                    reason: row.get(4)?,
                    added_at: time(5)?,
                    expires_at: time(6)?,
                };
                found.push((event, prefix));
            }
        }
        Ok(found)
    }

    pub fn image(&mut self) -> rusqlite::Result<Vec<u8>> {
        self.db.as_mut().map_or(Ok(Vec::new()), |db| Ok(db.serialize(MAIN_DB)?.to_vec()))
    }

    pub fn close(&mut self) {
        self.db = None;
    }
}

/// Puts a backup's history in place, unless the folder has one of its own.
pub fn restore(dir: &Path, image: &[u8]) -> Result<()> {
    let path = dir.join(FILE);
    if path.exists() || image.is_empty() {
        return Ok(());
    }
    purge(dir)?;
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(image)?;
        draft.as_file().sync_all()?;
        draft.persist(&path).map(drop).map_err(|cause| cause.error)
    };
    write().context(format_args!("cannot write {}", path.display()))
}

pub fn purge(dir: &Path) -> Result<()> {
    store::remove_database(&dir.join(FILE), &["-wal", "-journal"])
}
