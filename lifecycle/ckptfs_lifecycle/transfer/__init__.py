"""Copying files into and out of a volume without a mount."""
