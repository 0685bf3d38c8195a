"""Putting a run in order, so that a job resumes from a whole checkpoint."""
