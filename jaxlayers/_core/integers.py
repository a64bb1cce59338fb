"""Integer arithmetic. Helpers shared with `pallas_kernels` are defined there, as it cannot import jaxlayers."""

from pallas_kernels.tiling import balance_tile_size, ceil_div, round_up, unravel

__all__ = ["balance_tile_size", "ceil_div", "is_static", "round_up", "unravel"]


def is_static(*sizes: object) -> bool:
    """Returns whether all `sizes` are concrete. Under `jax.export` they may be symbolic."""
    return all(isinstance(size, int) for size in sizes)
