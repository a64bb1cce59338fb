"""Generated CPU kernels for pooling."""
