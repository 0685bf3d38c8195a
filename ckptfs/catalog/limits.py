"""The limits of a volume. What exceeds one is refused before it is stored. See docs/reference/limits.md."""

MAX_LINKS = 65_000
"""The most names of one file, as on ext4. A change to the file is published under each."""
MAX_ID = 1 << 42
"""The largest id of a hot file that fits in a handle."""
MAX_RECORD_BYTES = 512 << 20
"""The longest list of a file's chunks or a checkpoint's files. Neither database takes a value of 1 GB."""
MAX_SHARED_DIRECTORY_BYTES = 2300
"""The longest directory path in a cluster. With a name it is a key, and PostgreSQL indexes 2,704 bytes."""
INDEX_PART_BYTES = 256 << 10
"""The records in one part of the index. One transaction loads a part, and saves wait for it."""
INDEX_WAIT_BYTES = 4 << 20
"""Even the smallest upload waits for this much of the index to load, so that it can use deltas."""
