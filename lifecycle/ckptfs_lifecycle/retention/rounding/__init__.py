"""Round the optimizer's state in old checkpoints. docs/reference/rounding.md gives the rules."""
