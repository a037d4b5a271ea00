-- The tables that are as version 1 had them. Later versions add generations.sql.

-- One row. The secret keys the flow and limiter hashes.
CREATE TABLE daemon (
    secret BLOB NOT NULL,
    revision INTEGER NOT NULL,
    confirm_by INTEGER,
    rejected TEXT
) STRICT;

-- Packed lists, named by their SHA-256.
CREATE TABLE blobs (
    digest BLOB NOT NULL,
    part INTEGER NOT NULL,
    bytes BLOB NOT NULL,
    PRIMARY KEY (digest, part)
) STRICT;

-- What a NIC setting was before xdpd changed it. The epoch is the boot and the network namespace.
CREATE TABLE nic_settings (
    epoch TEXT NOT NULL,
    device INTEGER NOT NULL,
    setting TEXT NOT NULL,
    original INTEGER NOT NULL,
    PRIMARY KEY (epoch, device, setting)
) STRICT, WITHOUT ROWID;
