"""Servers, mounts and data that tests and benchmarks share."""
