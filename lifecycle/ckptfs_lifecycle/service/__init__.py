"""The three processes of a mount, and the means to start and stop them."""
