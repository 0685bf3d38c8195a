"""Making local changes durable: take a change set, upload it, commit a snapshot."""
