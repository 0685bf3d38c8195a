"""What the object stores have in common: watched and hedged requests, paged listings, and URLs."""
