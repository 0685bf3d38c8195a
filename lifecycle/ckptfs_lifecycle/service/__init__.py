"""The processes of a mount, of `run --no-fuse` and of a private catalog, and starting and stopping them."""
