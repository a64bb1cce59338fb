"""Decompositions of a conv into XLA's own operations."""
