"""Applying retention policies to the catalog. policy.py decides; this gathers the facts and acts."""
