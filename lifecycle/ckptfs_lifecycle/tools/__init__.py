"""The commands that examine a volume or a machine."""
