"""`ckptfs report`: a page of plots about a run."""
