"""The descriptor of one pass of a conv, which every back end reads."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._core.dtypes import get_accumulator_dtype
from jaxlayers._core.integers import ceil_div, is_static
from jaxlayers._core.windows import PaddingPairs, count_windows, dilate_shape
from jaxlayers._dispatch.descriptor import ROW_ALIGNMENT, ArrayType, OpDescriptor

# A conv relates three arrays, and each pass computes one from the other two: "y" is the forward pass, "x" the input
# gradient and "w" the weight gradient.
Role = Literal["x", "w", "y"]
OPERAND_ROLES: dict[Role, tuple[Role, Role]] = {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}
ArrayName = Literal["x", "w", "y", "b"]

# The named axes. Channels are split into a `vmap` member, one of that member's groups, and a channel of that group.
BATCH, MEMBER, GROUP, IN, OUT = "batch", "member", "group", "in", "out"
SPATIAL = ("depth", "height", "width")
TAPS = ("tap_depth", "tap_height", "tap_width")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvDescriptor(OpDescriptor):
    """Its arrays are x (batch, *image, in), w (*kernel, in / groups, out), y (batch, *output, out) and b (out,)."""

    result_role: Role
    batch_size: int
    group_count: int = 1
    group_inputs: int
    group_outputs: int
    image_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: PaddingPairs
    dtype: np.dtype  # of the results
    precision: lax.Precision
    is_gradient: bool  # only names the pass: a transposed conv also computes "x", but as its forward pass
    has_bias: bool = False  # whether a "y" pass takes b as a third operand, or a "w" pass returns db after dw
    operand_dtypes: tuple[np.dtype, ...] = ()  # set by `bind_conv`

    # The memory order of the caller's arrays. XLA cancels a transpose back to that order.
    channels_first: bool = False  # x and y as (batch, channels, *spatial)
    weights_first: bool = False  # w as (out, in, *kernel)
    member_count: int = 1  # the size of a `vmap` axis that was merged into the groups, as their major part

    # A `vmap` axis may also be merged into a group's channels. No member's values may then affect another's rounding.
    member_outputs: int | None = None  # one member's output channels in a group
    has_input_members: bool = False

    @property
    def rank(self) -> int:
        return len(self.image_shape)

    @property
    def unit_steps(self) -> tuple[int, ...]:
        return (1,) * self.rank

    @functools.cached_property
    def dilated_kernel_shape(self) -> tuple[int, ...]:
        return dilate_shape(self.kernel_shape, self.dilation)

    @functools.cached_property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(map(count_windows, self.image_shape, self.dilated_kernel_shape, self.stride, self.padding))

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_shape)

    @property
    def pixel_count(self) -> int:
        """The number of output positions in the whole batch."""
        return self.batch_size * math.prod(self.output_shape)

    @property
    def input_channels(self) -> int:
        return self.group_count * self.group_inputs

    @property
    def output_channels(self) -> int:
        return self.group_count * self.group_outputs

    @property
    def is_static_except_batch(self) -> bool:
        return is_static(*self.image_shape, *self.get_shape("w"), self.group_count)

    @functools.cached_property
    def is_empty(self) -> bool:
        """Whether no weight multiplies any input, so that every pass gives zeros."""
        if any(self.get_size(role) == 0 for role in OPERAND_ROLES):
            return True
        return self.is_static_except_batch and not all(map(self.find_live_taps, range(self.rank)))

    @property
    def is_highest_precision(self) -> bool:
        return self.precision == lax.Precision.HIGHEST

    @property
    def operand_names(self) -> tuple[ArrayName, ...]:
        roles = OPERAND_ROLES[self.result_role]
        return (*roles, "b") if self.has_bias and self.result_role == "y" else roles

    @property
    def result_names(self) -> tuple[ArrayName, ...]:
        return ("w", "b") if self.has_bias and self.result_role == "w" else (self.result_role,)

    @property
    def operands(self) -> list[ArrayType]:
        return list(map(self._make_array_type, self.operand_names, self.operand_dtypes))

    @property
    def results(self) -> list[ArrayType]:
        return [self._make_array_type(name, self.dtype) for name in self.result_names]

    @property
    def layer_name(self) -> str:
        labels = {
            f"conv x{self.get_shape('x')} w{self.get_shape('w')}": True,
            f"stride={self.stride}": self.stride != self.unit_steps,
            f"dilation={self.dilation}": self.dilation != self.unit_steps,
            f"padding={self.padding}": any(map(any, self.padding)),
            f"groups={self.group_count}": self.group_count != 1,
        }
        return _join_labels(labels | self._layout_labels).replace(", ", ",")

    @property
    def pass_name(self) -> str:
        if self.result_role == "w":
            return "weight_grad"
        if self.result_role == "y":
            return "transposed input_grad" if self.is_gradient else "forward"
        return "input_grad" if self.is_gradient else "transposed forward"

    @property
    def cache_key(self) -> str:
        """It omits the bias, which is too little work to change which implementation is fastest."""
        return f"{self.layer_name} {self._signature}"

    @property
    def kind(self) -> str:
        labels = {
            "bias": self.has_bias,
            "grouped": self.group_count > 1,
            "pointwise": self.tap_count == 1,
            "dilated": self.dilation != self.unit_steps,
            "unaligned_inputs": self.input_channels % ROW_ALIGNMENT != 0,
            "unaligned_outputs": self.output_channels % ROW_ALIGNMENT != 0,
        }
        return _join_labels({f"conv{self.rank}d {self._signature}": True} | self._layout_labels | labels)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"batch": self.batch_size, "groups": self.group_count}
        sizes |= {"group_in": self.group_inputs, "group_out": self.group_outputs}
        shapes = {"output": self.output_shape, "kernel": self.kernel_shape}
        shapes |= {"stride": self.stride, "dilation": self.dilation}
        return sizes | {f"{name} {axis}": size for name, shape in shapes.items() for axis, size in enumerate(shape)}

    def get_shape(self, name: ArrayName) -> tuple[int, ...]:
        if name == "x":
            return (self.batch_size, *self.image_shape, self.input_channels)
        if name == "y":
            return (self.batch_size, *self.output_shape, self.output_channels)
        return (*self.kernel_shape, self.group_inputs, self.output_channels) if name == "w" else (self.output_channels,)

    def get_size(self, name: ArrayName) -> int:
        return math.prod(self.get_shape(name))

    def get_memory_axes(self, name: ArrayName) -> tuple[str, ...]:
        """Returns the named axes of the caller's array, outermost first."""
        channels = (GROUP, IN if name == "x" else OUT)
        if name == "b":
            return (MEMBER, *channels)
        if name == "w":
            return (MEMBER, *channels, IN, *TAPS) if self.weights_first else (MEMBER, *TAPS, IN, *channels)
        return (MEMBER, BATCH, *channels, *SPATIAL) if self.channels_first else (MEMBER, BATCH, *SPATIAL, *channels)

    def get_shard(self, shards: Mapping[str, int]) -> Self | None:
        if not shards.keys() <= {BATCH, OUT}:
            return None
        # A partial sum is not rounded until the devices have added theirs.
        is_partial_sum = not shards.keys() <= set(self.results[0].axes)
        dtype = get_accumulator_dtype(self.dtype) if is_partial_sum else self.dtype
        shard = self.replace(batch_size=self.batch_size // shards.get(BATCH, 1), dtype=dtype)
        out_shards = shards.get(OUT, 1)
        if self.group_count == 1:
            return shard.replace(group_outputs=self.group_outputs // out_shards)
        if self.group_count % out_shards:
            return None
        member_count = self.member_count // out_shards if self.member_count % out_shards == 0 else 1
        return shard.replace(group_count=self.group_count // out_shards, member_count=member_count)

    def resize_to_output(self, output_shape: tuple[int, ...]) -> Self:
        """Returns the unpadded conv whose image is just large enough for `output_shape`."""
        axes = zip(output_shape, self.stride, self.dilated_kernel_shape, strict=True)
        image_shape = tuple((size - 1) * stride + span for size, stride, span in axes)
        return self.replace(image_shape=image_shape, padding=((0, 0),) * self.rank)

    def compute_padding_to(self, padded_shape: tuple[int, ...]) -> PaddingPairs:
        """Returns the low padding, with the high padding (or crop) that brings the image to `padded_shape`."""
        axes = zip(padded_shape, self.image_shape, self.padding, strict=True)
        return tuple((low, padded - size - low) for padded, size, (low, _) in axes)

    def compute_window_indices(self, axis: int) -> Array:
        """Returns the (outputs, taps) indices into the padded image along `axis`."""
        starts = jnp.arange(self.output_shape[axis]) * self.stride[axis]
        return starts[:, None] + jnp.arange(self.kernel_shape[axis])[None] * self.dilation[axis]

    def find_live_taps(self, axis: int) -> range:
        """Returns the smallest range of taps along `axis` outside which every tap reads only padding."""
        stride, (low, _) = self.stride[axis], self.padding[axis]

        def is_live(tap: int) -> bool:
            start = tap * self.dilation[axis] - low
            first_output = max(0, ceil_div(-start, stride))  # the first one past the low padding
            return first_output < self.output_shape[axis] and start + first_output * stride < self.image_shape[axis]

        taps = list(filter(is_live, range(self.kernel_shape[axis])))
        return range(taps[0], taps[-1] + 1) if taps else range(0)

    @property
    def _layout_labels(self) -> dict[str, bool]:
        members = {f"members={self.member_count}": self.member_count != 1}
        return {"channels_first": self.channels_first, "weights_first": self.weights_first, **members}

    @property
    def _signature(self) -> str:
        lhs_dtype, rhs_dtype, *_ = self.operand_dtypes
        return f"{self.pass_name} {lhs_dtype} by {rhs_dtype} to {self.dtype} {self.precision.name}"

    def _make_array_type(self, name: ArrayName, dtype: np.dtype) -> ArrayType:
        pixel_axes = (BATCH, *SPATIAL[-self.rank :])
        leading_axes = {"x": pixel_axes, "y": pixel_axes, "w": (*TAPS[-self.rank :], IN), "b": ()}[name]
        # With groups, a shard of the outputs reads only its own shard of the inputs.
        axes = (*leading_axes, IN if name == "x" and self.group_count == 1 else OUT)
        split_axes = (*leading_axes, MEMBER, GROUP) if self.member_count > 1 else (*leading_axes, GROUP)
        memory_order = tuple(split_axes.index(axis) for axis in self.get_memory_axes(name) if axis in split_axes)
        return ArrayType(self.get_shape(name), dtype, axes, self.member_count, memory_order)


def _join_labels(labels: Mapping[str, bool]) -> str:
    return " ".join(label for label, applies in labels.items() if applies)
