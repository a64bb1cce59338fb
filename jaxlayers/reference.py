"""The layers without their custom VJPs.

`jax.custom_vjp` has no forward mode, so use these under `jax.jvp`, `jax.jacfwd` and `jax.linearize`. They
take the same arguments as the layers, and share their checks and formulas.

Example:
    >>> x = jnp.array([1.0, -2.0])
    >>> jax.jvp(lambda x: jl.reference.dense(x, jnp.eye(2), activation="relu"), (x,), (x,))[1]
    Array([1., 0.], dtype=float32)
"""

import jaxlayers._ops.conv.api as _conv
import jaxlayers._ops.dense as _dense
import jaxlayers._ops.dropout as _dropout
import jaxlayers._ops.lrn.api as _lrn
import jaxlayers._ops.pool.api as _pool
import jaxlayers._ops.split as _split
from jaxlayers._core.custom_vjp import remove_custom_vjp as _remove_custom_vjp

__all__ = [
    "avg_pool",
    "concat",
    "conv",
    "conv_transpose",
    "conv_weight_grad",
    "dense",
    "dropout",
    "lrn",
    "max_pool",
    "split",
]

avg_pool = _remove_custom_vjp(_pool.avg_pool)
concat = _remove_custom_vjp(_split.concat)
conv = _remove_custom_vjp(_conv.conv)
conv_transpose = _remove_custom_vjp(_conv.conv_transpose)
conv_weight_grad = _remove_custom_vjp(_conv.conv_weight_grad)
dense = _remove_custom_vjp(_dense.dense)
dropout = _remove_custom_vjp(_dropout.dropout)
lrn = _remove_custom_vjp(_lrn.lrn)
max_pool = _remove_custom_vjp(_pool.max_pool)
split = _remove_custom_vjp(_split.split)
