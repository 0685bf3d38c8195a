"""One node's directory: its catalog, its hot files, and its connections to the remotes."""
