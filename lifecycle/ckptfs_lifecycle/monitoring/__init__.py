"""Watching a store: recovery points, missed objectives, metrics, endpoints and the hook."""
