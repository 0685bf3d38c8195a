-- Who wrote what, and how they ended. repository/evidence.py describes the values.

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,     -- random, since snapshots carry it to other catalogs
    node BIGINT NOT NULL,
    ending TEXT NOT NULL,
    started BIGINT NOT NULL,    -- an id from that moment
    ended BIGINT,
    process TEXT NOT NULL       -- the boot, pid and start time of its leader
);

ALTER TABLE inodes ADD COLUMN job BIGINT;
ALTER TABLE inodes ADD COLUMN pid BIGINT;
ALTER TABLE inodes ADD COLUMN marks BIGINT;
ALTER TABLE versions ADD COLUMN job BIGINT;
ALTER TABLE versions ADD COLUMN pid BIGINT;
ALTER TABLE versions ADD COLUMN marks BIGINT;

ALTER TABLE generations ADD COLUMN evidence BYTEA;
ALTER TABLE generations ADD COLUMN settled BIGINT NOT NULL DEFAULT 1;  -- it needs no further judging
UPDATE generations SET settled = 0 WHERE state IN ('partial', 'quarantined');
CREATE INDEX generations_unsettled ON generations (id) WHERE settled = 0
