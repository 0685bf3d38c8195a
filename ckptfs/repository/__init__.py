"""Everything that a volume stores in a remote. Start with repository.py."""
