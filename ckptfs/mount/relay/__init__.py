"""The relay, which owns /dev/fuse and serves file data."""
