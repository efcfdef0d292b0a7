"""From float32 graphs to integer kernels."""
