"""The parts of the hot tier: measuring room, choosing what goes, and letting go of deleted checkpoints."""
