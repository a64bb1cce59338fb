"""Convolution weight-gradient kernels for GPU, one module per family."""
