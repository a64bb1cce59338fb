"""Convolution: check the arguments, describe the geometry, choose an implementation, run it."""
