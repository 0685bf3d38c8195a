"""The fault sweeps, and the samples of them that the suite runs."""
