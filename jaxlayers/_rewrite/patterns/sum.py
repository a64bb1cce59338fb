"""Reads a sum together with the products and differences that make its terms.

XLA fuses those into a sum only if nothing else uses them. A normalisation's gradient shares them, so XLA writes each to
memory, though it is one step from an array that is there already.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jaxlayers._dispatch.fallback import Rewrite, UnsupportedOpError, require_unsharded
from jaxlayers._dispatch.primitive import strip_manual_axes
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.sum.descriptor import OPERATIONS, Formula, SumDescriptor, Term
from jaxlayers._ops.sum.primitive import SUM
from jaxlayers._rewrite.surroundings import Source, is_never_fused, made_by, source_of

# Fewer terms stay in a core's cache, where writing them costs little.
_FEWEST_TERMS = 1 << 18
# A normalisation's longest term has three or four operations.
_DEEPEST = 4
# With its result and its workspace, a kernel has no room for more.
_MOST_OPERANDS = 5


class _Step(NamedTuple):
    operation: str
    arguments: "list[_Step | Source]"


def rewrite_reduction(ctx: mlir.LoweringRuleContext, x: mlir.ir.Value, *, axes: Sequence[int], **_: Any) -> Rewrite:
    terms, result = strip_manual_axes([*ctx.avals_in, *ctx.avals_out])
    if terms.dtype != np.float32 or terms.size < _FEWEST_TERMS or not 1 < result.size < terms.size:
        raise UnsupportedOpError(f"axes={axes} of {terms} is not a partial float32 sum of {_FEWEST_TERMS}+ elements")
    require_unsharded(terms, range(terms.ndim))
    tree = _read(x, terms.size, _DEEPEST, may_join=True)
    reads = Counter(_sources(tree))
    sources, whole = list(reads), [source for source in reads if math.prod(source.shape) == terms.size]
    if isinstance(tree, Source) or len(sources) > _MOST_OPERANDS:
        raise UnsupportedOpError(
            f"the producer is not an expression of at most {_MOST_OPERANDS} operands, one broadcast"
        )
    if not whole or not all(each.uses > reads[each] or is_never_fused(each.value) for each in whole):
        raise UnsupportedOpError("the kernel would read an operand that XLA need not materialize")
    runs = _runs(terms, axes, sources)
    task = SumDescriptor(
        api_name="accelerate",
        implementation="auto",
        term=_term(tree, sources),
        shapes=tuple(tuple(math.prod(source.spread[axis] for axis in run) for run in runs) for source in sources),
        dtypes=tuple(source.dtype for source in sources),
        summed=tuple(number for number, run in enumerate(runs) if run[0] in axes),
    )
    if task.shape[-1] < Target("cpu").count_lanes(terms.dtype):
        raise UnsupportedOpError(f"the last axis of shape {task.shape} is shorter than a vector of this CPU")

    def function(*operands: Array) -> Array:
        (sums,) = SUM(task, *(array.reshape(shape) for array, shape in zip(operands, task.shapes, strict=True)))
        return sums.reshape(result.shape)

    replicated = terms.sharding.update(spec=PartitionSpec())
    types = [ShapedArray(source.shape, source.dtype, sharding=replicated) for source in sources]
    return Rewrite(SUM.registry, function, [source.value for source in sources], types)


def _read(value: mlir.ir.Value, size: int, depth: int, *, may_join: bool) -> _Step | Source:
    """Follows what made a value as far as that leads to a broadcast array.

    It passes one product of two whole arrays. Any other step that joins two is likely in memory anyway.
    """
    operation, operands = made_by(value)
    if operation not in OPERATIONS or depth == 0:
        return source_of(value)
    joins = len({source for source in map(source_of, operands) if math.prod(source.shape) == size}) > 1
    if joins and not (may_join and operation == "multiply"):
        return source_of(value)
    step = _Step(operation, [_read(each, size, depth - 1, may_join=may_join and not joins) for each in operands])
    return step if any(1 < math.prod(source.shape) < size for source in _sources(step)) else source_of(value)


def _sources(tree: _Step | Source) -> Iterator[Source]:
    if isinstance(tree, Source):
        yield tree
    else:
        for argument in tree.arguments:
            yield from _sources(argument)


def _term(tree: _Step | Source, sources: list[Source]) -> Term:
    if isinstance(tree, Source):
        return sources.index(tree)
    return Formula(tree.operation, tuple(_term(argument, sources) for argument in tree.arguments))


def _runs(terms: ShapedArray, summed: Sequence[int], sources: Sequence[Source]) -> list[list[int]]:
    """The neighbouring axes that the sum and every operand treat alike, and which can therefore be merged."""

    def role(axis: int) -> tuple[bool, list[bool]]:
        return axis in summed, [source.spread[axis] > 1 for source in sources]

    axes = [axis for axis, size in enumerate(terms.shape) if size > 1]
    return [list(run) for _, run in itertools.groupby(axes, role)]
