-- Where each chunk is in the remote, and which chunks make up each version. See docs/internals/packs.md.

CREATE TABLE packs (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,            -- its key in the remote
    size BIGINT NOT NULL,
    state TEXT NOT NULL,                  -- pending, stored, then for gc condemned and forgotten
    created_at DOUBLE PRECISION NOT NULL,
    state_at DOUBLE PRECISION NOT NULL
);

CREATE TABLE chunks (
    hash BYTEA PRIMARY KEY,
    pack BIGINT NOT NULL,
    start BIGINT NOT NULL, length BIGINT NOT NULL,  -- of its payload in the pack
    size BIGINT NOT NULL,                           -- once decoded
    codec INTEGER NOT NULL,
    base BYTEA,                                     -- the chunk that decoding needs
    standalone BIGINT NOT NULL,                     -- about what its length would be with no base
    nans BIGINT NOT NULL,
    born BIGINT NOT NULL,                           -- when it was encoded, in microseconds
    slot BIGINT, sketch BYTEA,                      -- of a keyframe: its place in a model, and a sample
    twin BIGINT,                                    -- shared by an fp32 chunk and its bf16 copy
    bad INTEGER NOT NULL DEFAULT 0,
    serving INTEGER NOT NULL DEFAULT 0              -- new deltas still refer to it
);
CREATE INDEX chunks_by_pack ON chunks (pack, codec, size, length, standalone);
CREATE INDEX chunks_by_base ON chunks (base) WHERE base IS NOT NULL;
CREATE INDEX chunks_by_slot ON chunks (slot, born) WHERE slot IS NOT NULL;
CREATE INDEX chunks_by_twin ON chunks (twin, size, born) WHERE twin IS NOT NULL;
CREATE INDEX chunks_serving ON chunks (hash) WHERE serving = 1;

CREATE TABLE extents (
    version BIGINT NOT NULL, start BIGINT NOT NULL, size BIGINT NOT NULL, hash BYTEA NOT NULL,
    PRIMARY KEY (version, start)
);
CREATE INDEX extents_by_hash ON extents (hash);

-- Chunks against which nothing is known, leaving their bases aside.
CREATE VIEW intact_chunks AS
    SELECT c.* FROM chunks c
    WHERE c.bad = 0 AND EXISTS (SELECT 1 FROM packs p WHERE p.id = c.pack AND p.state = 'stored');

-- Chunks that a version may refer to: intact, like the one or two that they rest on.
CREATE VIEW good_chunks AS
    SELECT c.* FROM intact_chunks c
    WHERE c.base IS NULL OR EXISTS (
        SELECT 1 FROM intact_chunks b WHERE b.hash = c.base AND (
            b.base IS NULL OR EXISTS (SELECT 1 FROM intact_chunks k WHERE k.hash = b.base AND k.base IS NULL)))
