"""Loads a snapshot into a catalog."""
