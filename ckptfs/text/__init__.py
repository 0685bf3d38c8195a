"""Sizes, durations and file names as people write and read them."""
