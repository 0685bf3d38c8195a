"""Checkpoints in a volume: finding them, judging them, keeping their generations, healing runs."""
