"""Keeping a plain directory and a volume alike, without FUSE. See docs/internals/without-fuse.md."""
