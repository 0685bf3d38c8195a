-- What lets the nodes of a cluster save without waiting for each other. Only PostgreSQL has it.

CREATE SEQUENCE ids;
SELECT setval('ids', last) FROM counter;

-- The node of the last job to make a change, whose sync waits for it even if that job wrote no file.
ALTER TABLE changes ADD COLUMN node BIGINT;

-- What a version's writer found when it checked the file's structure, so that no other node need read it.
ALTER TABLE versions ADD COLUMN checked TEXT
