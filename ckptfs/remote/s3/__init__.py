"""A remote in an S3 bucket. scheme.py is the entry point, and remote.py has the four verbs."""
