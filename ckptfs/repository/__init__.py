"""All that is stored in a remote: the marker, the lease, packs, snapshots and their records."""
