"""The CUDA back end. docs/gpu.md says what runs where."""
