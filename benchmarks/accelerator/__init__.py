"""The benchmark of a GPU or a TPU, which docs/accelerators.md describes."""
