"""prune, pin, unpin and gc."""
