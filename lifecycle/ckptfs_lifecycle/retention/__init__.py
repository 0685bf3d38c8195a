"""Deciding which checkpoints to keep, and pruning the rest."""
