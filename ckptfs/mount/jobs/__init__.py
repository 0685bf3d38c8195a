"""Which job each writer belongs to, and how each job ends. See docs/internals/evidence.md."""
