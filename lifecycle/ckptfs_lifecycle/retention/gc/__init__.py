"""Garbage collection: frees the space in the remote that nothing refers to."""
