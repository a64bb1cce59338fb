"""Convs as generated CPU kernels.

A kernel tiles its result into blocks. For each block it packs the inputs into its thread's scratch as padded float32,
multiplies them in the one microkernel, and copies the result out. Only those copies depend on the layouts and dtypes.
"""
