//! Opens the SQLite file. A damaged, foreign or newer file is refused and left untouched.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use xdpd_policy::error::{Context, Error, Result, bail, error};

const FILE: &str = "state.db";
pub const VERSION: i32 = 3;
/// The size at which the write-ahead log is checkpointed. Bans wait while that much is copied.
pub const LOG_BYTES: u64 = 1 << 20;
const PAGE_BYTES: u64 = 4096;
/// "xdpd"
const APPLICATION_ID: i32 = 0x7864_7064;

/// An error of SQLite, of JSON or of the contents, before it becomes a message for the user.
pub type Failure = Box<dyn std::error::Error>;
pub type StoreResult<T> = Result<T, Failure>;

pub fn path_in(dir: &Path) -> PathBuf {
    dir.join(FILE)
}

/// The file in which the dataplane keeps the known sources.
pub fn sources_path_in(dir: &Path) -> PathBuf {
    dir.join("known-sources")
}

/// Returns the connection and the version. Call [`accept`] once the contents have been read.
pub fn open(dir: &Path) -> Result<(Connection, i32)> {
    let path = path_in(dir);
    if !path.try_exists().context(format_args!("cannot look into {}", dir.display()))? {
        create(dir, &path)?;
    }
    let unusable = |cause| unusable(&path, cause);
    let has_log = dir.join(format!("{FILE}-wal")).exists();
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    if fs::metadata(&path).is_ok_and(|file| file.len() == 0) {
        return Err(damaged(&path, "it is empty"));
    }
    let db = Connection::open_with_flags(&path, flags).map_err(unusable)?;
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log).map_err(unusable)?;
    db.busy_timeout(Duration::ZERO).map_err(unusable)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE").map_err(unusable)?;

    let number = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let version = number("user_version").map_err(unusable)?;
    if version > VERSION {
        bail!(
            Refused,
            "{} has version {version} and comes from a newer xdpd; this one reads up to version {VERSION}. \
             Install the newer xdpd, or move the file away. Nothing was changed",
            path.display()
        );
    }
    if version < 1 || number("application_id").map_err(unusable)? != APPLICATION_ID {
        return Err(damaged(&path, "it is not a database of xdpd"));
    }
    let verdict: String =
        db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).map_err(unusable)?;
    if verdict != "ok" {
        return Err(damaged(&path, &verdict.replace('\n', " ")));
    }
    Ok((db, version))
}

pub fn accept(db: &Connection) -> rusqlite::Result<()> {
    db.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    db.execute_batch(&format!(
        "PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
         PRAGMA wal_autocheckpoint = {}; PRAGMA journal_size_limit = {}",
        LOG_BYTES / PAGE_BYTES,
        // Avoid truncating the log: reusing its blocks makes a sync faster.
        2 * LOG_BYTES
    ))
}

/// Builds the file under another name, so that a crash leaves either no file or a complete one.
fn create(dir: &Path, path: &Path) -> Result<()> {
    let doing = format!("cannot create {}", path.display());
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir).context(&doing)?;
    purge(dir)?;
    let draft = dir.join(format!("{FILE}-new"));
    File::options().write(true).create_new(true).mode(0o600).open(&draft).context(&doing)?;
    let mut secret = [0u8; 24];
    getrandom::fill(&mut secret).map_err(|cause| error!(Failed, "no random numbers: {cause}"))?;
    let fill = || {
        let db = Connection::open(&draft)?;
        db.execute_batch(&format!(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;
             PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; {} {}",
            include_str!("schema.sql"),
            include_str!("generations.sql")
        ))?;
        db.execute("INSERT INTO daemon (secret, revision) VALUES (?, 0)", [secret])?;
        db.close().map_err(|(_, cause)| cause)
    };
    fill().context(&doing)?;
    fs::rename(&draft, path).and_then(|()| File::open(dir)?.sync_all()).context(&doing)
}

/// Removes the database, and nothing else in the folder.
pub fn purge(dir: &Path) -> Result<()> {
    remove_database(&sources_path_in(dir), &[".new"])?;
    remove_database(&path_in(dir), &["-wal", "-shm", "-new", "-new-wal", "-new-journal"])
}

/// Removes a database, and the files whose names add one of `suffixes`. A missing file is no error.
pub fn remove_database(database: &Path, suffixes: &[&str]) -> Result<()> {
    for suffix in [""].iter().chain(suffixes) {
        let mut path = database.to_owned();
        path.as_mut_os_string().push(suffix);
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {}
            removed => removed.context(format_args!("cannot remove {}", path.display()))?,
        }
    }
    Ok(())
}

fn unusable(path: &Path, cause: rusqlite::Error) -> Error {
    let shown = path.display();
    match cause.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            error!(Conflict, "{shown} is in use; stop the other xdpd, or use another --state-dir")
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => damaged(path, &cause),
        _ => error!(Failed, "cannot open {shown}: {cause}"),
    }
}

pub fn damaged(path: &Path, cause: &(impl std::fmt::Display + ?Sized)) -> Error {
    error!(
        Failed,
        "{} is damaged: {cause}. Nothing was changed, and a filter that was running still is. \
         Restore the file, or move it away to start from the config file alone",
        path.display()
    )
}
