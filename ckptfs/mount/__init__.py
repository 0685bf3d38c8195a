"""The mount: a relay that owns /dev/fuse, and a worker that keeps the names."""
