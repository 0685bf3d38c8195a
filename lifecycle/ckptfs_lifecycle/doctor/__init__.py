"""`ckptfs doctor`: trying each thing that a mount needs, and leaving all as it was."""
