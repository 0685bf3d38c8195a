"""The `ckptfs` command."""
