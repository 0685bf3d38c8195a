"""Many nodes on one catalog: joining, uploading, and node failure. See docs/reference/cluster.md."""
