"""Sums of products with broadcast operands, which are most of the gradient of a batch or layer normalisation."""
