"""Freeing what nothing refers to. docs/retention.md derives the order of the steps."""
