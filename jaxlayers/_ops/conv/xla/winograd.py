"""Winograd's minimal filtering: a tile of m outputs and k taps takes m + k - 1 products on each axis.

It evaluates polynomials at that many points and interpolates (Lavin and Gray, arXiv 1509.09308).
"""

import numpy as np

from jaxlayers._ops.conv.xla.tiled_transform import Transform, make_transform_implementation

# A tile of n points takes the first n - 1 of these, and infinity. With more, a 3-D conv would exceed an error of 2e-5
# in float32. Pairs of reciprocals amplify rounding errors less than the usual 1 and 2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_MAX_POINTS = len(_POINTS) + 1


def _make_transform(tap_count: int, output_size: int) -> Transform:
    tile_outputs = 1 if tap_count == 1 else min(output_size, _MAX_POINTS - tap_count + 1)
    point_count = tile_outputs + tap_count - 1

    def make_vandermonde(length: int) -> np.ndarray:
        """Maps a polynomial's coefficients to its values at the points. At infinity that is the last coefficient."""
        return np.vstack([np.vander(_POINTS[: point_count - 1], length, increasing=True), np.eye(length)[-1]])

    inverse = np.linalg.inv(make_vandermonde(point_count))
    return {"x": inverse.T, "w": make_vandermonde(tap_count), "y": make_vandermonde(tile_outputs)}


WINOGRAD = make_transform_implementation("winograd", _make_transform, max_taps=_MAX_POINTS)
