"""`drill`: a rehearsal of losing the node."""
