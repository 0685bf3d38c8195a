"""Loading a snapshot into a catalog."""
