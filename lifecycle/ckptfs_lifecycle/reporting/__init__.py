"""`report`: the runs of a store as one HTML page."""
