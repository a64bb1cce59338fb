"""`lrn`."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxlayers._core import arguments
from jaxlayers._core.custom_vjp import is_custom_vjp_enabled
from jaxlayers._core.dtypes import promote_to_float
from jaxlayers._core.integers import is_static
from jaxlayers._ops.lrn.conventions import Convention, resolve_settings
from jaxlayers._ops.lrn.descriptor import LrnDescriptor
from jaxlayers._ops.lrn.formula import Formula
from jaxlayers._ops.lrn.primitive import LRN, LrnImplementation


def lrn(
    x: ArrayLike,
    size: int | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    k: float | None = None,
    *,
    axis: int | None = None,
    convention: Convention | None = None,
    implementation: LrnImplementation = "auto",
) -> Array:
    """Applies local response normalisation across channels.

        y[c] = x[c] * (k + alpha / size * sum of x[i]**2 over the window around c) ** -beta

    The window is clipped at the first and last channel, but the divisor stays `size`. Defaults depend on `convention`:

        convention     size, alpha, beta, k      axis       even size
        None           5, 1, 0.75, 1             -1         ValueError
        "onednn"       5, 1, 0.75, 1             required   uses size - 1
        "torch"        required, 1e-4, 0.75, 1   required   one more channel below
        "onnx"         required, 1e-4, 0.75, 1   required   one more channel above
        "tensorflow"   11, 1, 0.5, 1             -1         ValueError

    Under "tensorflow", `size` is `2 * depth_radius + 1`, and `alpha` is not divided by it. For forward mode,
    use `jaxlayers.reference.lrn`.

    Args:
        x: An array with at least one axis.
        size: The number of channels in a window.
        alpha: The scale of the squares, at least 0.
        beta: The exponent.
        k: The offset, above 0.
        axis: The channel axis.
        convention: The framework to match. None uses the defaults of BigDL and Caffe.
        implementation: "auto", "xla", "cpu", "pallas_gpu" or "pallas_tpu".

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jl.lrn(jnp.ones(3), size=3, alpha=3.0, beta=1.0, k=2.0)
        Array([0.25, 0.2 , 0.25], dtype=float32)

    Reference:
        Krizhevsky et al., "ImageNet Classification with Deep Convolutional Neural Networks", 2012.
    """
    arguments.check_arrays("lrn", x=x)
    formula, axis = resolve_settings(size, alpha, beta, k, axis, convention)
    name = arguments.check_choice("lrn", "implementation", implementation, LRN.registry.names)
    return _apply_lrn(x, formula, axis, name, is_custom_vjp_enabled())


@jax.jit(static_argnums=(1, 2, 3, 4))
def _apply_lrn(x: Array, formula: Formula, axis: int, implementation: str, use_custom_vjp: bool) -> Array:
    (x,) = promote_to_float("lrn", x=x)
    axis = arguments.canonicalize_axis("lrn", axis, x.shape)
    if is_static(x.shape[axis]):
        formula = formula.clip_window(x.shape[axis])
    descriptor = LrnDescriptor(
        api_name="lrn", implementation=implementation, formula=formula, shape=x.shape, axis=axis, dtype=x.dtype
    )
    return LRN.apply(descriptor, x, use_custom_vjp=use_custom_vjp)
