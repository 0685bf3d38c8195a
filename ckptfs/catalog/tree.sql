-- Names, versions and what has been published. Names and paths are bytes. File times are in
-- nanoseconds; columns that end in _at are seconds since the epoch.

CREATE TABLE counter (last BIGINT NOT NULL);
INSERT INTO counter VALUES (1);

CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE inodes (
    id INTEGER PRIMARY KEY,
    mode BIGINT NOT NULL, uid BIGINT NOT NULL, gid BIGINT NOT NULL, rdev BIGINT NOT NULL,
    atime BIGINT NOT NULL, mtime BIGINT NOT NULL, ctime BIGINT NOT NULL,
    target BYTEA,               -- of a symbolic link
    nlink BIGINT NOT NULL,
    version BIGINT,             -- the latest sealed content; none until a new file is first sealed
    work BIGINT,                -- the hot file being written, until it is sealed
    worker BIGINT,              -- the node that has that file
    work_at DOUBLE PRECISION,   -- when that last began
    closed_at DOUBLE PRECISION, -- when a writer last called close() on it
    fsynced_size BIGINT,        -- how long it was at its last fsync
    closing_size BIGINT         -- how long it was at that close(); in a cluster, until a version has that
);
CREATE INDEX inodes_by_version ON inodes (version) WHERE version IS NOT NULL;
CREATE INDEX inodes_at_work ON inodes (worker, work) WHERE work IS NOT NULL;

CREATE TABLE entries (
    parent BIGINT NOT NULL, name BYTEA NOT NULL,
    id BIGINT NOT NULL,         -- the readdir cookie
    inode BIGINT NOT NULL,
    PRIMARY KEY (parent, name)
);
CREATE INDEX entries_in_order ON entries (parent, id);
CREATE INDEX entries_by_inode ON entries (inode);

CREATE TABLE handles (
    id INTEGER PRIMARY KEY, node BIGINT NOT NULL,
    inode BIGINT NOT NULL, hot BIGINT NOT NULL, writable INTEGER NOT NULL,
    seen_as BIGINT NOT NULL     -- the kernel's number for the file
);
CREATE INDEX handles_by_inode ON handles (inode);
CREATE INDEX handles_by_hot ON handles (node, hot);

-- The result of each recent request, so that one that is sent again after a crash is not done twice.
CREATE TABLE replies (
    slot INTEGER PRIMARY KEY,   -- each node has a range of them
    request BIGINT NOT NULL, result BIGINT NOT NULL
);

CREATE TABLE versions (
    id INTEGER PRIMARY KEY,
    size BIGINT NOT NULL,
    node BIGINT,                         -- which wrote it, and is to upload it
    wanted INTEGER NOT NULL DEFAULT 0,   -- another node is waiting to read it
    synced INTEGER NOT NULL DEFAULT 0,   -- its bytes have reached its writer's disk
    stored INTEGER NOT NULL DEFAULT 0,   -- its extents are recorded, and their chunks are in the remote
    durable INTEGER NOT NULL DEFAULT 0,  -- a committed snapshot has it
    damaged INTEGER NOT NULL DEFAULT 0,  -- no good copy is known
    nans BIGINT NOT NULL DEFAULT 0,
    sha256 BYTEA,
    sealed_at DOUBLE PRECISION NOT NULL DEFAULT 0
);
CREATE INDEX versions_waiting ON versions (node, id) WHERE durable = 0;

-- On each node that has a version, the hot file whose first `size` bytes it is.
CREATE TABLE residents (
    version BIGINT NOT NULL, node BIGINT NOT NULL, hot BIGINT NOT NULL,
    PRIMARY KEY (version, node)
);
CREATE INDEX residents_by_hot ON residents (node, hot);

CREATE TABLE hot_files (
    id INTEGER PRIMARY KEY,
    node BIGINT NOT NULL,
    complete INTEGER NOT NULL,  -- 0 while it is being filled
    used_at DOUBLE PRECISION NOT NULL
);
CREATE TABLE loose (version INTEGER PRIMARY KEY);  -- lost a user, and may have none left
CREATE TABLE trash (hot INTEGER PRIMARY KEY, node BIGINT NOT NULL);  -- to unlink, once the catalog is synced

-- Who needs a version besides its inode: a published record, a cut, a generation.
CREATE TABLE holds (holder BYTEA NOT NULL, version BIGINT NOT NULL, PRIMARY KEY (holder, version));
CREATE INDEX holds_by_version ON holds (version);

-- A checkpoint's files as they were at one moment.
CREATE TABLE generations (
    id INTEGER PRIMARY KEY,
    path BYTEA NOT NULL,
    run BYTEA NOT NULL,
    files BYTEA NOT NULL,
    state TEXT NOT NULL,
    state_at DOUBLE PRECISION NOT NULL,
    info TEXT NOT NULL
);
CREATE INDEX generations_by_path ON generations (path, id);
CREATE INDEX generations_by_run ON generations (run, id);
CREATE INDEX generations_by_state ON generations (state);

-- What the next snapshot must look at.
CREATE TABLE changes (kind TEXT NOT NULL, name BYTEA NOT NULL, id BIGINT NOT NULL, PRIMARY KEY (kind, name));
CREATE INDEX changes_in_order ON changes (id);

-- The last committed snapshot, record by record. A null value is a deletion that an older segment needs.
CREATE TABLE records (key BYTEA PRIMARY KEY, value BYTEA, segment BIGINT NOT NULL);
CREATE INDEX records_by_segment ON records (segment)
