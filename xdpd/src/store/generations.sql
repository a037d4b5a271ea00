-- Generation 0 is in force. Generation 1, if present, is what a rollback returns to.

-- The runtime layer, the rules of the guard and the fleet, and the digest of every list, as JSON.
CREATE TABLE generations (
    generation INTEGER PRIMARY KEY,
    document TEXT NOT NULL
) STRICT;

-- The file's layer as JSON, apart so that no runtime change rewrites it, and its SHA-256.
CREATE TABLE files (
    generation INTEGER PRIMARY KEY,
    document TEXT NOT NULL,
    digest BLOB NOT NULL
) STRICT;

-- Runtime entries added or removed one by one, on top of their holder's list. The row of an entry
-- that has expired may stay for a while. A holder's name may have tags after a tab: see `Holder`.
CREATE TABLE edits (
    generation INTEGER NOT NULL,
    set_name TEXT NOT NULL,
    holder TEXT NOT NULL,
    prefix BLOB NOT NULL,
    removed INTEGER NOT NULL,
    expires_at INTEGER,
    added_at INTEGER,
    reason TEXT,
    PRIMARY KEY (generation, set_name, holder, prefix)
) STRICT, WITHOUT ROWID;

-- The length of the wait that ends at daemon.confirm_by. A row with another time is left over.
CREATE TABLE IF NOT EXISTS confirm_wait (
    confirm_by INTEGER NOT NULL,
    seconds INTEGER NOT NULL
) STRICT;
