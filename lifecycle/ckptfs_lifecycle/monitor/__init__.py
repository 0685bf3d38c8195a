"""Status, objectives, metrics and the hook."""
