"""Reads lax's window reductions as pools. Their windows may run along any axes."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxlayers._dispatch.fallback import Rewrite, UnsupportedOpError, require_unsharded
from jaxlayers._dispatch.primitive import strip_manual_axes
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.pool.descriptor import PoolDescriptor
from jaxlayers._ops.pool.primitive import POOL
from jaxlayers._rewrite.surroundings import before_zero_padding

# With fewer channels, locating each window dominates the kernel, even if they fill a vector.
_MIN_CHANNELS = 12


class _Window(NamedTuple):
    """Along one axis of the array."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1

    @classmethod
    def each(cls, params: Mapping[str, Any]) -> list[Self]:
        sizes = params["window_dimensions"]
        dilation = params.get("window_dilation", [1] * len(sizes))
        axes = zip(sizes, params["window_strides"], params["padding"], dilation, strict=True)
        return [cls(int(size), int(step), (int(low), int(high)), int(gap)) for size, step, (low, high), gap in axes]


def rewrite_max(ctx: mlir.LoweringRuleContext, x: mlir.ir.Value, **params: Any) -> Rewrite:
    _require_no_spacing(params)
    types = strip_manual_axes(ctx.avals_in)
    return _rewrite("max", _Window.each(params), types[0], [x], types, is_gradient=False)


def rewrite_max_gradient(ctx: mlir.LoweringRuleContext, dy: mlir.ir.Value, x: mlir.ir.Value, **params: Any) -> Rewrite:
    if params["select_prim"] is not lax.ge_p:
        raise UnsupportedOpError(f"select_prim={params['select_prim']} is not supported, only ge (a max pool)")
    dy_type, x_type = strip_manual_axes(ctx.avals_in)
    return _rewrite("max", _Window.each(params), x_type, [x, dy], [x_type, dy_type], is_gradient=True)


def rewrite_sum(ctx: mlir.LoweringRuleContext, x: mlir.ir.Value, **params: Any) -> Rewrite:
    windows, (x_type, result) = _Window.each(params), strip_manual_axes([*ctx.avals_in, *ctx.avals_out])
    _require_no_spacing(params)
    if any(window.dilation > 1 for window in windows):
        raise UnsupportedOpError(f"window_dilation={params['window_dilation']} is not supported for a sum")
    if any(map(_is_running_total, windows, x_type.shape)):
        raise UnsupportedOpError(f"padding={params['padding']} makes a cumulative sum, for which XLA is faster")
    # lax writes a sum pool's gradient as a sum pool of dy, after spacing that out with zeros.
    if (padded := before_zero_padding(x)) and (reverse := _reversed(windows, padded.config)):
        dy_type = x_type.update(shape=padded.shape)
        return _rewrite("sum", reverse, result, [padded.value], [dy_type], is_gradient=True)
    return _rewrite("sum", windows, x_type, [x], [x_type], is_gradient=False)


def _require_no_spacing(params: Mapping[str, Any]) -> None:
    if any(step != 1 for step in params["base_dilation"]):
        raise UnsupportedOpError(f"base_dilation={params['base_dilation']} is not supported")


def _is_running_total(window: _Window, length: int) -> bool:
    return window.size == length > 1 and window.stride == 1 and sorted(window.padding) == [0, length - 1]


def _reversed(windows: list[_Window], config: list[tuple[int, int, int]]) -> list[_Window] | None:
    """The pool whose gradient is these windows' sums over an array that was padded so, if there is one."""
    reverse = []
    for window, (before, after, between) in zip(windows, config, strict=True):
        stride, low, high = between + 1, window.size - 1 - before, window.size - 1 - after
        # The pool may stop short of its image's end, but by less than a stride.
        if window != _Window(window.size) or min(before, after, low) < 0 or high <= -stride:
            return None
        reverse.append(_Window(window.size, stride, (low, max(high, 0))))
    return reverse


def _rewrite(
    reduction: Literal["max", "sum"],
    windows: list[_Window],
    x: ShapedArray,
    operands: list[mlir.ir.Value],
    types: list[ShapedArray],
    *,
    is_gradient: bool,
) -> Rewrite:
    first, end = _pooled_axes(windows)
    for array in types:
        require_unsharded(array, [*range(first, end), *range(end + 1, x.ndim)])
    # The axes after the pooled ones hold the channels. If they hold only one, the axis before does.
    pooled, trailing = windows[first:end], x.shape[end:]
    is_channels_first = first > 0 and math.prod(trailing) == 1
    task = PoolDescriptor(
        api_name=f"{reduction}_pool",
        implementation="auto",
        reduction=reduction,
        batch=x.shape[: first - 1] if is_channels_first else x.shape[:first],
        image=x.shape[first:end],
        channels=x.shape[first - 1] if is_channels_first else math.prod(trailing),
        window=tuple(window.size for window in pooled),
        stride=tuple(window.stride for window in pooled),
        dilation=tuple(window.dilation for window in pooled),
        padding=tuple(window.padding for window in pooled),
        dtype=x.dtype,
        is_gradient=is_gradient,
        channels_first=is_channels_first,
    )
    if _is_faster_in_xla(task):
        raise UnsupportedOpError(f"channels={task.channels} is below {_MIN_CHANNELS} or does not fill a vector")
    return Rewrite(POOL.registry, functools.partial(_run, task, trailing), operands, types)


def _run(task: PoolDescriptor, trailing: tuple[int, ...], *arrays: Array) -> Array:
    """The task, on arrays that have these axes after the pooled ones."""
    end = arrays[0].ndim - len(trailing)
    if task.channels_first:
        channels = len(task.batch)
        (result,) = POOL(task, *(jnp.moveaxis(array.reshape(array.shape[:end]), channels, -1) for array in arrays))
        result = jnp.moveaxis(result, -1, channels)
    else:
        (result,) = POOL(task, *(array.reshape(*array.shape[:end], task.channels) for array in arrays))
    return result.reshape(*result.shape[:end], *trailing)


def _is_faster_in_xla(task: PoolDescriptor) -> bool:
    """The kernel's lanes run across channels. In some passes XLA's run along the image, so they are always full."""
    across = task.channels * (math.prod(task.batch) if task.channels_first else 1)
    is_vectorised = task.reduction == "sum" if task.is_gradient else len(task.image) == 1
    return is_vectorised and across < max(Target("cpu").count_lanes(task.dtype), _MIN_CHANNELS)


def _pooled_axes(windows: list[_Window]) -> tuple[int, int]:
    """The first axis along which the window does anything, and the one after the last."""
    axes = [axis for axis, window in enumerate(windows) if window != _Window(dilation=window.dilation)]
    if not axes or axes[-1] - axes[0] >= 3:
        raise UnsupportedOpError(f"the pooled axes {axes} do not span 1 to 3 adjacent axes")
    if any(min(window.padding) < 0 for window in windows):
        raise UnsupportedOpError(f"padding={tuple(window.padding for window in windows)} is negative")
    return axes[0], axes[-1] + 1
