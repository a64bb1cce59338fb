"""Winograd's minimal filtering with two outputs to a tile, for any kernel size, stride and dilation.

A *sub-filter* of r evenly spaced taps takes r + 1 products instead of 2r, by evaluating polynomials at that many points
(Lavin and Gray, arXiv 1509.09308). A longer or strided kernel is a sum of sub-filters. With two outputs, a product
mixes an input into an output only if that output's window holds it, so masks and padding behave as in direct
convolution. Larger tiles would save more multiplications, but mix all their inputs.
"""
