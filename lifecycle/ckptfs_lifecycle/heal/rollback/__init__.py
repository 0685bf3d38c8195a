"""Taking a run back to an earlier step, with healing's means, and undoing that."""
