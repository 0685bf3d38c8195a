"""What a volume cannot hold. Each is refused before it is stored. See docs/reference/limits.md."""

MAX_LINKS = 65_000
"""Names of one file, as on ext4. A change to the file is published under each."""
MAX_ID = 1 << 42
"""A handle has room for a hot file's id up to this."""
MAX_RECORD_BYTES = 512 << 20
"""One file's list of chunks, or one checkpoint's list of files. Neither database takes a value of 1 GB."""
MAX_SHARED_DIRECTORY_BYTES = 2300
"""A directory's path in a cluster. With a name added it is a key, and PostgreSQL indexes 2,704 bytes."""
