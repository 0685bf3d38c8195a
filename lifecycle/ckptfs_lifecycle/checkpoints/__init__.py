"""Checkpoints in a volume: finding them, judging them, and keeping their generations."""
