//! Large values, stored once under their hash. They are split so bans can be saved between parts.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rusqlite::{Connection, params};
use sha2::{Digest as _, Sha256};
use xdpd_lists::Prefix;
use xdpd_policy::{Digest, List};

use crate::store::database::StoreResult;

pub fn digest(bytes: &[u8]) -> Digest {
    Sha256::digest(bytes).into()
}

#[derive(Clone, Default)]
pub struct Blobs {
    /// The blobs whose parts are all in the database.
    pub whole: HashSet<Digest>,
    /// Lists read so far, so that two generations share their memory.
    pub lists: HashMap<Digest, Arc<List>>,
}

pub fn write_part(
    db: &Connection,
    digest: Digest,
    part: u32,
    bytes: &[u8],
) -> rusqlite::Result<()> {
    let mut insert = db.prepare_cached("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)")?;
    insert.execute(params![digest, part, bytes]).map(drop)
}

impl Blobs {
    pub fn write(
        &mut self,
        db: &Connection,
        digest: Digest,
        parts: impl Iterator<Item = Vec<u8>>,
    ) -> rusqlite::Result<()> {
        if self.whole.insert(digest) {
            (0..).zip(parts).try_for_each(|(part, bytes)| write_part(db, digest, part, &bytes))?;
        }
        Ok(())
    }

    pub fn read(&mut self, db: &Connection, wanted: Digest) -> StoreResult<Vec<u8>> {
        let mut query = db.prepare("SELECT bytes FROM blobs WHERE digest = ? ORDER BY part")?;
        let mut bytes = Vec::new();
        for part in query.query_map([wanted], |row| row.get::<_, Vec<u8>>(0))? {
            bytes.extend(part?);
        }
        if digest(&bytes) != wanted {
            return Err("a stored list or config fails its checksum".into());
        }
        self.whole.insert(wanted);
        Ok(bytes)
    }

    pub fn read_list(&mut self, db: &Connection, digest: Digest) -> StoreResult<Arc<List>> {
        if let Some(list) = self.lists.get(&digest) {
            return Ok(list.clone());
        }
        let bytes = self.read(db, digest)?;
        let mut rest = &bytes[..];
        let list = Arc::new(List::new(std::iter::from_fn(|| Prefix::unpack(&mut rest)).collect()));
        if list.digest() != digest {
            return Err("a stored list cannot be read".into());
        }
        self.lists.insert(digest, list.clone());
        Ok(list)
    }

    /// Deletes up to `max` parts of the blobs not in `needed`. Returns whether there were any.
    pub fn collect(
        &mut self,
        db: &Connection,
        needed: &HashSet<Digest>,
        max: Option<usize>,
    ) -> rusqlite::Result<bool> {
        self.whole.retain(|digest| needed.contains(digest));
        let mut query = db.prepare_cached("SELECT rowid, digest FROM blobs")?;
        let mut parts: Vec<(i64, Digest)> =
            query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
        parts.retain(|(_, digest)| !needed.contains(digest));
        parts.sort_unstable();
        let transaction = db.unchecked_transaction()?;
        // Delete the newest first: they lie at the end of the file, so no page has to move.
        for (row, _) in parts.iter().rev().take(max.unwrap_or(usize::MAX)) {
            db.prepare_cached("DELETE FROM blobs WHERE rowid = ?")?.execute([row])?;
        }
        transaction.commit().map(|()| !parts.is_empty())
    }
}
