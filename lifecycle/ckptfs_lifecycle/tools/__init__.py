"""The commands that examine a volume or a machine, and those that manage a volume's keys."""
