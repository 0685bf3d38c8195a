"""The database. All SQL is here, behind operations that are one transaction each."""
