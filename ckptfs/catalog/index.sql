-- The parts of the last snapshot's index, and how much of it is in `packs`, `chunks` and `extents`.

CREATE TABLE index_parts (
    number INTEGER PRIMARY KEY,
    name TEXT NOT NULL,         -- its key in the remote
    size BIGINT NOT NULL, bad INTEGER NOT NULL, packed BIGINT NOT NULL,
    totals TEXT NOT NULL,       -- as JSON
    loaded INTEGER NOT NULL
);
CREATE INDEX index_parts_unloaded ON index_parts (number) WHERE loaded = 0;

-- The records of the loaded parts, as they are in the remote.
CREATE TABLE index_records (
    key BYTEA NOT NULL, part BIGINT NOT NULL, value BYTEA NOT NULL,
    PRIMARY KEY (key, part)
);
CREATE INDEX index_records_by_part ON index_records (part, key);

-- The versions whose extents are not loaded. That they have no rows in `extents` does not make them zeros.
CREATE TABLE unloaded (
    version INTEGER PRIMARY KEY,
    part BIGINT NOT NULL, digest BYTEA NOT NULL,  -- where the extents are
    covered BIGINT NOT NULL                       -- the bytes in them
);
CREATE INDEX unloaded_by_part ON unloaded (part)
