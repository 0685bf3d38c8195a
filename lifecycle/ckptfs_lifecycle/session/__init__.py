"""Attaching a store to its remote, as a reader or as its writer."""
