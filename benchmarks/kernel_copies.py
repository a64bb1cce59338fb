"""Prints, for each full-size weight gradient on TPU, the bytes of x and dy that are copied outside the kernel.

It inspects the jaxpr, so it needs no TPU, and it cannot detect a layout change that XLA inserts.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from benchmarks.gpu.cases import CASES, DTYPES, ConvCase

_TILED_AXIS_COUNT = 2  # a TPU tiles the last two axes of an array, so only a reshape of the other axes is free


def count_copied_bytes(case: ConvCase, dtype: str) -> list[int]:
    """Returns, for x and dy of `case`, the bytes of the largest copy made before the kernel, or 0 if there is none."""
    jaxpr = jax.make_jaxpr(functools.partial(case.run_pass, "pallas_tpu"))(*case.get_operand_types(dtype)).jaxpr
    return [max(_list_copy_sizes(jaxpr, {operand}), default=0) for operand in jaxpr.invars]


def _list_copy_sizes(jaxpr: Any, sources: Collection[Any]) -> list[int]:
    """Returns the size in bytes of each array that `jaxpr` derives from `sources` upstream of a `pallas_call`."""
    derived_vars, sizes = set(sources), []
    for equation in jaxpr.eqns:
        derived_mask = [not isinstance(operand, Literal) and operand in derived_vars for operand in equation.invars]
        if not any(derived_mask) or equation.primitive.name == "pallas_call":
            continue
        subjaxprs = list(jaxprs_in_params(equation.params))
        for subjaxpr in subjaxprs:
            inner_sources = [var for var, is_derived in zip(subjaxpr.invars, derived_mask, strict=True) if is_derived]
            sizes += _list_copy_sizes(subjaxpr, inner_sources)
        if not subjaxprs:
            derived_vars.update(equation.outvars)
            sizes += [] if _is_view(equation) else [_count_bytes(result.aval) for result in equation.outvars]
    return sizes


def _is_view(equation: Any) -> bool:
    if equation.primitive.name not in ("reshape", "broadcast_in_dim", "squeeze"):
        return False
    operand, result = equation.invars[0].aval, equation.outvars[0].aval
    return operand.size == result.size and operand.shape[-_TILED_AXIS_COUNT:] == result.shape[-_TILED_AXIS_COUNT:]


def _count_bytes(array_type: Any) -> int:
    return math.prod(array_type.shape) * array_type.dtype.itemsize


def _format_megabytes(sizes: Sequence[int]) -> str:
    return " | ".join(f"{size / 1e6:.1f}" for size in sizes)


def main() -> None:
    print("| Case | Dtype | x, MB | dy, MB | Copy of x, MB | Copy of dy, MB |\n|---|---|---|---|---|---|")
    for name, case in CASES.items():
        if isinstance(case, ConvCase):
            for dtype in DTYPES:
                sizes = [*map(_count_bytes, case.get_operand_types(dtype)), *count_copied_bytes(case, dtype)]
                print(f"| {name} | {dtype} | {_format_megabytes(sizes)} |")


if __name__ == "__main__":
    main()
