"""Parameters and arithmetic of sliding windows, shared by convolution and pooling."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jaxlayers._core import arguments

PaddingPairs = tuple[tuple[int, int], ...]
Layout = Literal["channels_last", "channels_first"]
PaddingName = Literal["VALID", "SAME"]
Padding = PaddingName | int | Sequence[int | Sequence[int]]
CheckedPadding = PaddingName | int | PaddingPairs

LAYOUTS: tuple[Layout, ...] = ("channels_last", "channels_first")
_PADDING_NAMES: tuple[PaddingName, ...] = ("VALID", "SAME")


def check_padding(api_name: str, padding: Any) -> CheckedPadding:
    if isinstance(padding, str):
        return arguments.check_choice(api_name, "padding", padding, _PADDING_NAMES)
    if not arguments.is_sequence(padding):
        return arguments.check_integer(api_name, "padding", padding)
    pairs = []
    for item in padding:
        sides = arguments.check_integers(api_name, "padding", item, minimum=None)
        sides = (sides, sides) if isinstance(sides, int) else sides
        if len(sides) != 2:
            raise ValueError(
                f"{api_name}: padding takes an int or a (low, high) pair for each spatial axis, but got {item!r}."
            )
        pairs.append((sides[0], sides[1]))
    return tuple(pairs)


def broadcast_to_rank[T](api_name: str, name: str, value: T | tuple[T, ...], rank: int) -> tuple[T, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{api_name}: {name}={value} has {len(value)} entries, but x has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}. Give one for each spatial axis, or one int for all, "
            "and check that x has its batch axis."
        )
    return value


def resolve_padding(
    api_name: str, padding: CheckedPadding, image: Sequence[int], span: Sequence[int], stride: Sequence[int]
) -> PaddingPairs:
    """Returns the (low, high) padding of each spatial axis. `span` is the dilated window's shape."""
    if isinstance(padding, str):
        return tuple((_to_int(low), _to_int(high)) for low, high in lax.padtype_to_pads(image, span, stride, padding))
    pairs = ((padding, padding),) * len(image) if isinstance(padding, int) else padding
    return broadcast_to_rank(api_name, "padding", pairs, len(image))


def _to_int(size: Any) -> int:
    return size.item() if hasattr(size, "item") else size


def dilate_shape(kernel: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    return tuple((size - 1) * factor + 1 for size, factor in zip(kernel, dilation, strict=True))


def count_windows(size: int, span: int, stride: int, padding: tuple[int, int]) -> int:
    return (size + sum(padding) - span) // stride + 1


def format_spatial_axes(rank: int) -> str:
    return ("length", "height, width", "depth, height, width")[rank - 1]


def check_image(api_name: str, x: Array, layout: Layout, name: str = "x") -> None:
    if not 3 <= x.ndim <= 5:
        axes = "(batch, *spatial, channels)" if layout == "channels_last" else "(batch, channels, *spatial)"
        hint = f" For one example, pass {name}[None]." if x.ndim < 3 else " Merge leading axes, or use jax.vmap."
        raise ValueError(f"{api_name}: {name} of shape {x.shape} must be {axes}, with 1 to 3 spatial axes.{hint}")


def check_window_fits(
    api_name: str, x: Array, layout: Layout, image: Sequence[int], span: Sequence[int], padding: PaddingPairs
) -> None:
    padded = tuple(size + sum(pair) for size, pair in zip(image, padding, strict=True))
    if any(isinstance(size, int) and size < window for size, window in zip(padded, span, strict=True)):
        raise ValueError(
            f'{api_name}: x of shape {x.shape} with layout="{layout}" has spatial size {padded} once padded, '
            f'but the window spans {tuple(span)}. Use a smaller window or more padding, such as "SAME", '
            "and check the layout."
        )


def to_channels_last(x: Array, layout: Layout) -> Array:
    return x if layout == "channels_last" else jnp.moveaxis(x, 1, -1)


def from_channels_last(x: Array, layout: Layout) -> Array:
    return x if layout == "channels_last" else jnp.moveaxis(x, -1, 1)


def pad_spatial(x: Array, padding: Sequence[tuple[int, int]], value: ArrayLike = 0) -> Array:
    """Pads the axes of `x` that follow the batch axis with `value`. Negative `padding` crops."""
    config = [(0, 0, 0), *((low, high, 0) for low, high in padding)]
    config += [(0, 0, 0)] * (x.ndim - len(config))
    if not any(map(any, config)):
        return x
    # Padding before slicing allows a crop that is larger than the unpadded axis.
    padded = lax.pad(x, jnp.array(value, x.dtype), [(max_dim(a, 0), max_dim(b, 0), 0) for a, b, _ in config])
    starts = [max_dim(-low, 0) for low, _, _ in config]
    stops = [size - max_dim(-high, 0) for size, (_, high, _) in zip(padded.shape, config, strict=True)]
    return lax.slice(padded, starts, stops)
