"""Convolution weight-gradient kernels for TPU, one module per family."""
