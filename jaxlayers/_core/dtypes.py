"""The floating-point types that the layers compute in."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

FLOAT_DTYPES = tuple(np.dtype(dtype) for dtype in (jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16))


def promote_to_float(api_name: str, **arrays: Array | None) -> list[Any]:
    """Casts `arrays` to their common floating-point dtype. Integers are converted, and None passes through."""
    present = {name: array for name, array in arrays.items() if array is not None}
    for name, array in present.items():
        if array.dtype not in FLOAT_DTYPES and not any(jnp.issubdtype(array.dtype, k) for k in (jnp.integer, bool)):
            raise TypeError(
                f"{api_name}: {name} has dtype {array.dtype}, but it must be float32, float64, bfloat16, "
                f"float16 or an integer type. Convert it with {name}.astype."
            )
    dtype = jnp.result_type(*present.values())
    if dtype not in FLOAT_DTYPES:
        dtype = jnp.result_type(float)
    return [None if array is None else array.astype(dtype) for array in arrays.values()]


def get_accumulator_dtype(*dtypes: np.dtype) -> np.dtype:
    """Returns float64 if any of `dtypes` is float64, and otherwise float32."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def cast_to_accumulator(array: Array) -> Array:
    return array.astype(get_accumulator_dtype(array.dtype))
