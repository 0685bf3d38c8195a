"""`ckptfs plan`: how often to save, and what that costs."""
