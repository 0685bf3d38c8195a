"""The file system: the mount, the catalog, remotes, and the formats that they share."""
