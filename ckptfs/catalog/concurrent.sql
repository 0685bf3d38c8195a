-- What lets the nodes of a cluster save without waiting for each other. Only PostgreSQL has it.

CREATE SEQUENCE ids;
SELECT setval('ids', last) FROM counter;

-- The nodes whose jobs have made a change. Their syncs wait for it, even if those jobs wrote no file.
ALTER TABLE changes ADD COLUMN nodes BIGINT[] NOT NULL DEFAULT '{}';

-- What a version's writer found when it checked the file's structure, so that no other node need read it.
ALTER TABLE versions ADD COLUMN checked TEXT
