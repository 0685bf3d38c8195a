"""One node's directory: its catalog, its hot files, and its way to the remotes."""
