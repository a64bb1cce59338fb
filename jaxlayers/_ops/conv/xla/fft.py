"""Convolution by the discrete Fourier transform of each tile, in real arithmetic.

At these lengths a matmul with a constant matrix is faster than XLA's FFT. A complex product takes three real
ones, because `Re(abc) = 4/3 * sum of Re(ra) * Re(rb) * Re(rc)` over the three cube roots r of 1.
"""

import numpy as np

from jaxlayers._core.integers import balance_tile_size
from jaxlayers._ops.conv.xla.tiled_transform import Transform, make_transform_implementation

# The matrices grow as the square of the kernel's length.
_MAX_TAPS = 256


def _make_transform(tap_count: int, output_size: int) -> Transform:
    # Longer tiles would save few more multiplications, and would enlarge the transformed weights.
    tile_outputs = balance_tile_size(output_size, 2 * tap_count - 1)
    period = tile_outputs + tap_count - 1
    points: list[tuple[float, float, float]] = []
    for frequency in range(period // 2 + 1):
        if 2 * frequency % period == 0:  # its coefficients are real
            points.append((frequency, 0, 1))
        else:  # it also represents its conjugate, which doubles the 4/3
            points += [(frequency, root / 3, 8 / 3) for root in range(3)]
    frequencies, phases, scales = np.array(points).T[:, :, None]

    def evaluate_basis(positions: np.ndarray) -> np.ndarray:
        return np.cos(2 * np.pi * (frequencies * positions / period + phases))

    return {
        "x": evaluate_basis(-np.arange(period)),
        "w": evaluate_basis(np.arange(tap_count)) * scales / period,
        "y": evaluate_basis(np.arange(tile_outputs)),
    }


FFT = make_transform_implementation("fft", _make_transform, max_taps=_MAX_TAPS)
