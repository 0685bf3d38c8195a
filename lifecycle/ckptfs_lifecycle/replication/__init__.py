"""Copies a volume to its replicas, and promotes a replica to be the primary."""
