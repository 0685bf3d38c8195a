"""Jobs, and volumes to run them on, for the tests of what healing and retention leave of a run."""
