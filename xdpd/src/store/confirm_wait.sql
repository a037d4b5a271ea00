-- An optional part of version 1, created at the first wait for confirmation.
-- The length of the wait that ends at daemon.confirm_by. A row with another time is left over.
CREATE TABLE IF NOT EXISTS confirm_wait (
    confirm_by INTEGER NOT NULL,
    seconds INTEGER NOT NULL
) STRICT;
