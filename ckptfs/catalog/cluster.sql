-- What only PostgreSQL has. Times here are seconds by the server's clock. See docs/reference/cluster.md.

CREATE TABLE ckptfs_format (version BIGINT NOT NULL);

CREATE TABLE nodes (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,                       -- random, and kept in its store
    host TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'left',              -- joining, joined, then left or dead
    mounted BIGINT NOT NULL DEFAULT 0,               -- it has a mover, and so can lead
    joined BIGINT NOT NULL DEFAULT 0,                -- an id from when it joined
    since BIGINT NOT NULL DEFAULT 0,                 -- an id from when a job on it last began or ended
    lease DOUBLE PRECISION NOT NULL DEFAULT 0,
    seen_at DOUBLE PRECISION NOT NULL DEFAULT 0,     -- its last heartbeat
    steady_at DOUBLE PRECISION NOT NULL DEFAULT 0    -- since when its heartbeats have had no gap
);
CREATE INDEX nodes_in_line ON nodes (joined) WHERE state IN ('joining', 'joined');

ALTER TABLE chunks ADD COLUMN node BIGINT;           -- which packed it, if that is known
CREATE INDEX chunks_by_maker ON chunks (slot, node, born) WHERE slot IS NOT NULL;

CREATE INDEX versions_by_node ON versions (node, id);
CREATE INDEX versions_damaged ON versions (id) WHERE damaged = 1;
CREATE INDEX hot_files_by_node ON hot_files (node, id);
CREATE INDEX trash_by_node ON trash (node);
CREATE INDEX handles_by_alias ON handles (node, seen_as);
CREATE INDEX versions_unstored ON versions (node, id) WHERE stored = 0
