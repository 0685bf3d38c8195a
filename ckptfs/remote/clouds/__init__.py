"""Remotes in Google Cloud Storage and Azure Blob Storage. schemes.py is the entry point."""
