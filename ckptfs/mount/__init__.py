"""The mount: a relay that owns /dev/fuse and serves file data, and a worker that answers all other calls."""
