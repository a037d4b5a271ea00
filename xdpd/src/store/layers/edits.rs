//! The rows of the entries that were added or removed one by one.

use std::collections::HashMap;

use rusqlite::{Connection, Rows, params};
use xdpd_lists::Prefix;
use xdpd_policy::{Edit, Entries, Hold, Layers, Reason, Time};

use crate::store::database::StoreResult;

/// One holder's rows of one set.
#[derive(Clone, Copy)]
pub struct HolderRows<'a> {
    pub generation: u32,
    pub set: &'a str,
    pub holder: &'a str,
}

const OF_HOLDER: &str = "generation = ? AND set_name = ? AND holder = ?";

impl HolderRows<'_> {
    /// Writes what differs from `old`, which is what the database holds.
    pub fn write(
        self,
        db: &Connection,
        old: Option<&Entries>,
        new: Option<&Entries>,
    ) -> StoreResult<()> {
        let Self { generation, set, holder } = self;
        let kept = old.filter(|old| new.is_some_and(|new| new.has_same_list(old)));
        if kept.is_none() {
            // Delete all rows for a new list, or an expired entry's row would hide that prefix.
            db.prepare_cached(&format!("DELETE FROM edits WHERE {OF_HOLDER}"))?
                .execute(params![generation, set, holder])?;
        }
        let mut replace =
            db.prepare_cached("REPLACE INTO edits VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
        let none = Entries::none();
        for (prefix, edit) in new.unwrap_or(none).edits_since(kept.unwrap_or(none)) {
            let mut packed = Vec::new();
            prefix.pack(&mut packed);
            let (removed, hold) = match edit {
                Some(Edit::Added(hold)) => (false, hold),
                Some(Edit::Removed) => (true, &Hold::default()),
                None => {
                    self.delete(db, &packed)?;
                    continue;
                }
            };
            let [expiry, added_at] =
                [hold.expiry, hold.added_at()].map(|time| time.map(Time::millis));
            let reason = hold.reason().map(|reason| &**reason);
            replace.execute(params![
                generation, set, holder, packed, removed, expiry, added_at, reason
            ])?;
        }
        Ok(())
    }

    fn delete(self, db: &Connection, prefix: &[u8]) -> rusqlite::Result<usize> {
        db.prepare_cached(
            "DELETE FROM edits WHERE generation = ? AND set_name = ? AND holder = ? AND prefix = ?",
        )?
        .execute(params![self.generation, self.set, self.holder, prefix])
    }

    pub fn read(self, db: &Connection, entries: &mut Entries) -> StoreResult<()> {
        let sql = format!(
            "SELECT prefix, removed, expires_at, added_at, reason FROM edits WHERE {OF_HOLDER}"
        );
        put_rows(db.prepare(&sql)?.query(params![self.generation, self.set, self.holder])?, entries)
    }
}

/// Adds rows to `entries`. The columns are: prefix, is removed, expiry, added at, reason.
pub fn put_rows(mut rows: Rows<'_>, entries: &mut Entries) -> StoreResult<()> {
    // Entries that were added together share one allocation for their time and reason.
    let mut origins = HashMap::new();
    while let Some(row) = rows.next()? {
        let prefix = Prefix::unpack(&mut &row.get::<_, Vec<u8>>(0)?[..]);
        let prefix = prefix.ok_or("a set has a bad entry")?;
        let expiry = row.get::<_, Option<i64>>(2)?.map(Time::from_millis);
        let key: (Option<i64>, Option<String>) = (row.get(3)?, row.get(4)?);
        let origin = origins.entry(key).or_insert_with_key(|(added_at, reason)| {
            let reason = reason.as_deref().map(Reason::shortened);
            Hold::new(None, Time::from_millis((*added_at)?), reason).origin
        });
        let is_removed: bool = row.get(1)?;
        entries.put(prefix, (!is_removed).then(|| Hold { expiry, origin: origin.clone() }));
    }
    Ok(())
}

/// The key that a sweep has reached: a set, a holder and a packed prefix.
pub type Position = (String, String, Vec<u8>);

/// Looks at the next few rows, and deletes those whose entries are no longer in `saved`. Key order
/// writes each page once, whereas expiry order would write a page for each row.
pub fn sweep(
    db: &Connection,
    generation: u32,
    saved: &Layers,
    from: &Position,
) -> rusqlite::Result<Option<Position>> {
    const ROWS: u32 = 1024;
    let transaction = db.unchecked_transaction()?;
    let sql = "SELECT set_name, holder, prefix FROM edits
        WHERE generation = ? AND (set_name, holder, prefix) > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT ?";
    let mut query = db.prepare_cached(sql)?;
    let rows =
        query.query_map(params![generation, from.0, from.1, from.2, ROWS], |row| row.try_into())?;
    let mut rows: Vec<Position> = rows.collect::<Result<_, _>>()?;
    for (set, holder, packed) in &rows {
        let share = saved.sets.get(&**set).and_then(|set| set.runtime.get::<str>(holder));
        let prefix = Prefix::unpack(&mut &packed[..]);
        if share.zip(prefix).is_some_and(|(entries, prefix)| !entries.is_edited(prefix)) {
            HolderRows { generation, set, holder }.delete(db, packed)?;
        }
    }
    transaction.commit().map(|()| rows.pop())
}
