"""Matmuls, which run as 1x1 convs."""
