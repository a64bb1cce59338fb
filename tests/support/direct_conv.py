"""Direct convolution in NumPy, one tap at a time, in the array layout of `guarantee_layers`.

Each pass computes in its arguments' dtype, and skips products with padding or with zeros inserted by lhs_dilation.
"""

import functools
import itertools

import numpy as np

from support.guarantee_layers import Results


def _convert_to_slice(indices):
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    return slice(indices[0], indices[-1] + 1, step)


@functools.lru_cache(maxsize=1)
def _list_tap_indices(layer):
    """Returns the indices into w, y and x for each tap that reads at least one input pixel."""
    taps_by_axis = []
    for axis in layer.axes:
        reads = [(tap, *axis.get_read_indices(tap)) for tap in range(axis.kernel)]
        reads = [(tap, outputs, pixels) for tap, outputs, pixels in reads if len(outputs)]
        taps_by_axis.append([(tap, *map(_convert_to_slice, indices)) for tap, *indices in reads])
    return [
        [(..., *index, slice(None)) for index in zip(*tap, strict=True)] for tap in itertools.product(*taps_by_axis)
    ]


def _reshape_to_matrices(images):
    """Reshapes `images` to one (pixels, channels) matrix for each vmap index and group."""
    return images.reshape(*images.shape[:2], -1, images.shape[-1])


def _accumulate_product(accumulator, images, weights):
    rows = _reshape_to_matrices(images)
    product = rows * weights if rows.shape[-1] == 1 else rows @ weights  # NumPy's matmul is slow on one column
    accumulator += product.reshape(accumulator.shape)


def _allocate_zeros(layer, name, dtype):
    return np.zeros((layer.vmap_size, *layer.get_shape(name)[1:]), dtype)


def compute_forward(layer, x, w):
    y = _allocate_zeros(layer, "dy", x.dtype)
    for tap, outputs, pixels in _list_tap_indices(layer):
        _accumulate_product(y[outputs], x[pixels], w[tap])
    return y


def compute_input_grad(layer, dy, w):
    dx = _allocate_zeros(layer, "x", dy.dtype)
    for tap, outputs, pixels in _list_tap_indices(layer):
        _accumulate_product(dx[pixels], dy[outputs], w[tap].mT)
    return dx


def compute_weight_grad(layer, x, dy):
    dw = _allocate_zeros(layer, "w", x.dtype)
    for tap, outputs, pixels in _list_tap_indices(layer):
        dw[tap] = _reshape_to_matrices(x[pixels]).mT @ _reshape_to_matrices(dy[outputs])
    return dw


def compute_in_float64(layer, inputs):
    x, w, b, dy = (array.astype(np.float64) for array in inputs)
    with np.errstate(invalid="ignore"):
        return Results(
            compute_forward(layer, x, w) + b, compute_input_grad(layer, dy, w), compute_weight_grad(layer, x, dy)
        )


def find_read_inputs(layer, y_mask, w_mask):
    """Returns a mask of the elements of x that the y in `y_mask` read through the weights in `w_mask`."""
    is_read = compute_input_grad(layer, y_mask.astype(np.float32), w_mask.astype(np.float32)) > 0
    return is_read if layer.get_shape("x")[0] == layer.vmap_size else is_read.any(0, keepdims=True)


def find_read_outputs(layer, dx_mask, w_mask):
    """Returns a mask of the elements of dy that the dx in `dx_mask` read through the weights in `w_mask`."""
    return compute_forward(layer, dx_mask.astype(np.float32), w_mask.astype(np.float32)) > 0
