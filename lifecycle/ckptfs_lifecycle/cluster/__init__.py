"""Many nodes on one catalog: joining, uploading, and going on without the dead. See docs/cluster.md."""
