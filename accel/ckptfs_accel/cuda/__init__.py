"""The CUDA back end. docs/reference/gpu.md says what runs where."""
