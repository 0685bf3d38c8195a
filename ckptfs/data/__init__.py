"""The data plane: from files to packs, and back."""
