"""Reading chunks from the remotes, and checking them."""
