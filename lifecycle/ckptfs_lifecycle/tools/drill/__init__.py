"""`ckptfs drill`: rehearsing a restore."""
