"""Lowers lax's own convs, pools and matmuls to our primitives. Tracing is untouched, so only XLA sees a difference."""
