"""What happens to a volume over time: publishing, eviction, healing, retention."""
