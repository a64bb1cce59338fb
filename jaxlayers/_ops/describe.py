"""Summary statistics of a pytree's arrays."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_HEADERS = ("path", "shape", "dtype", "mean abs", "L2 norm", "non-finite")
_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, int, float, complex)
_Array = jax.Array | np.ndarray


class _Row(NamedTuple):
    path: str
    shape: str
    dtype: str
    mean_abs: float | None = None
    norm: float | None = None
    non_finite: int | None = None


def describe(tree: Any) -> str:
    """Returns a table of the arrays in a pytree, such as parameters, gradients or an optimiser's state.

    Each row gives an array's path, shape, dtype, `mean(abs(leaf))`, `sqrt(sum(leaf**2))` and count of non-finite
    values. The last line gives the total size and the global norm, which excludes integer arrays such as a step count.

    Args:
        tree: A pytree of concrete arrays or numbers. Other leaves, such as functions, are skipped.
            Inside `jax.jit`, call this from `jax.debug.callback`.

    Returns:
        The table as a string.

    Example:
        >>> print(jl.describe({"w": jnp.array([3.0, -4.0])}))
        path    shape    dtype      mean abs    L2 norm    non-finite
        ------  -------  -------  ----------  ---------  ------------
        w       (2,)     float32         3.5          5             0
        total size 2, global norm 5
    """
    from tabulate import tabulate

    rows, size, norms = [], 0, []
    for path, array in _collect_arrays(tree):
        row = _Row(path, str(array.shape), str(array.dtype))
        if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool:  # a random key has no magnitude
            row = _add_statistics(row, np.asarray(array))
            size += array.size
        if row.norm is not None and jnp.issubdtype(array.dtype, jnp.inexact):
            norms.append(row.norm)
        rows.append(row)
    table = tabulate(rows, _HEADERS, floatfmt=".7g", disable_numparse=[0] if rows else True)
    return f"{table}\ntotal size {size}, global norm {math.hypot(*norms):.7g}"


def _collect_arrays(tree: Any) -> list[tuple[str, _Array]]:
    """Returns the path and value of each leaf of `tree` that is an array or a number."""
    arrays: list[tuple[str, _Array]] = []
    other_leaves = []
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator="/") or "."
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                f"describe: leaf {path} is a traced value, but it must be concrete. Describe the result "
                "outside jax.jit, or use jax.debug.callback(lambda tree: print(describe(tree)), tree)."
            )
        if isinstance(leaf, _ARRAY_TYPES):
            arrays.append((path, leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)))
        elif hasattr(leaf, "shape"):  # skipping another library's tensor would give a wrong total
            raise TypeError(f"describe: {_format_leaf_error(path, leaf)}")
        else:
            other_leaves.append((path, leaf))
    if other_leaves and not arrays:
        raise TypeError(f"describe: tree holds no array: {_format_leaf_error(*other_leaves[0])}")
    return arrays


def _format_leaf_error(path: str, leaf: object) -> str:
    return f"leaf {path} must be a JAX or NumPy array, but got {type(leaf).__name__}."


def _add_statistics(row: _Row, array: np.ndarray) -> _Row:
    magnitudes = np.abs(array.astype(np.complex128 if np.iscomplexobj(array) else np.float64))
    return row._replace(
        mean_abs=magnitudes.mean() if array.size else None,
        norm=float(np.linalg.norm(magnitudes.ravel())),
        non_finite=int(np.count_nonzero(~np.isfinite(magnitudes))),
    )
