-- Version 1. A later version migrates from this one when it opens the file.

-- One row. The secret keys the flow and limiter hashes.
CREATE TABLE daemon (
    secret BLOB NOT NULL,
    revision INTEGER NOT NULL,
    confirm_by INTEGER,
    rejected TEXT
) STRICT;

-- Generation 0 is in force. Generation 1, if present, is what a rollback returns to.
CREATE TABLE generations (
    generation INTEGER PRIMARY KEY,
    document TEXT NOT NULL
) STRICT;

-- Config texts and packed lists, named by their SHA-256.
CREATE TABLE blobs (
    digest BLOB NOT NULL,
    part INTEGER NOT NULL,
    bytes BLOB NOT NULL,
    PRIMARY KEY (digest, part)
) STRICT;

-- Runtime entries added or removed one by one, on top of a set's list.
CREATE TABLE edits (
    generation INTEGER NOT NULL,
    set_name TEXT NOT NULL,
    prefix BLOB NOT NULL,
    removed INTEGER NOT NULL,
    expires_at INTEGER,
    PRIMARY KEY (generation, set_name, prefix)
) STRICT, WITHOUT ROWID;

-- What a NIC setting was before xdpd changed it. The epoch is the boot and the network namespace.
CREATE TABLE nic_settings (
    epoch TEXT NOT NULL,
    device INTEGER NOT NULL,
    setting TEXT NOT NULL,
    original INTEGER NOT NULL,
    PRIMARY KEY (epoch, device, setting)
) STRICT, WITHOUT ROWID;
