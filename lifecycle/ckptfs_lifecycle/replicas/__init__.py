"""Replicas: what makes a remote one, how it is filled, and how it becomes the primary."""
