"""What the CPU kernels add to a conv's descriptor: the sizes of one loop nest, and each array's strides in it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxlayers._codegen.shapes import Shape, compute_strides, select_axes
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.descriptor import BATCH, GROUP, IN, MEMBER, OUT, SPATIAL, TAPS, ConvDescriptor, Role

# The result's axes, and the axes that are summed over. A conv of lower rank has leading spatial axes of size 1.
PIXELS, CHANNELS = (BATCH, *SPATIAL), (MEMBER, GROUP, OUT)
REDUCTION = (IN, *TAPS)


class AxisWindow(NamedTuple):
    """On one axis, result index p reads source index `(p * stride + tap * dilation - low_padding) / lhs_dilation`.

    If that is not an integer it reads nothing. The result therefore consists of *cells* of `lhs_dilation` *phases*, and
    each tap contributes to one phase. Either `stride` or `lhs_dilation` is 1.
    """

    source_size: int = 1
    result_size: int = 1
    tap_count: int = 1
    stride: int = 1
    lhs_dilation: int = 1
    dilation: int = 1
    low_padding: int = 0

    @property
    def cell_count(self) -> int:
        return ceil_div(self.result_size, self.lhs_dilation)

    def get_phase(self, tap: int) -> int:
        return (self.low_padding - tap * self.dilation) % self.lhs_dilation

    def group_taps_by_phase(self, taps: range) -> list[list[int]]:
        return [[tap for tap in taps if self.get_phase(tap) == phase] for phase in range(self.lhs_dilation)]

    def get_source_index(self, tap: int) -> int:
        """Returns the source index that the first cell reads through `tap`."""
        return ceil_div(tap * self.dilation - self.low_padding, self.lhs_dilation)


class LoopNest(NamedTuple):
    """`result[pixel, out] = bias[out] + sum of source[pixel shifted by tap, in] * weights[tap, in, out]`.

    In the input gradient, the source is dy and the result is dx. The weight gradient has the forward pass's nest.
    """

    conv: ConvDescriptor
    sizes: Shape  # the spatial axes count cells
    windows: Mapping[str, AxisWindow]
    source_strides: Shape
    weight_strides: Shape
    result_strides: Shape

    @property
    def phase_counts(self) -> Shape:
        return {axis: window.lhs_dilation for axis, window in self.windows.items()}

    def get_cell_strides(self, result_strides: Shape) -> Shape:
        return {axis: result_strides[axis] * self.phase_counts.get(axis, 1) for axis in PIXELS}

    def get_result_shape(self, cells: Shape) -> Shape:
        """Returns the result's pixel shape in a block of `cells`."""
        return {axis: cells[axis] * self.phase_counts.get(axis, 1) for axis in PIXELS}


def build_loop_nest(conv: ConvDescriptor) -> LoopNest:
    def name_axes(names: Sequence[str], shape: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(names, (1,) * (len(names) - conv.rank) + shape, strict=True))

    sizes = name_axes(TAPS, conv.kernel_shape) | {IN: conv.group_inputs, MEMBER: conv.member_count}
    sizes |= {GROUP: conv.group_count // conv.member_count, OUT: conv.group_outputs, BATCH: conv.batch_size}
    x_sizes, y_sizes = (sizes | name_axes(SPATIAL, shape) for shape in (conv.image_shape, conv.output_shape))
    role_sizes: dict[Role, Shape] = {"x": x_sizes, "w": sizes, "y": y_sizes}
    x, w, y = (compute_strides(select_axes(each, conv.get_memory_axes(role))) for role, each in role_sizes.items())
    windows = [AxisWindow()] * (len(SPATIAL) - conv.rank)
    axes = zip(conv.image_shape, conv.output_shape, conv.kernel_shape, conv.stride, conv.dilation, strict=True)
    for (x_size, y_size, tap_count, stride, dilation), (low, _) in zip(axes, conv.padding, strict=True):
        if conv.result_role == "x":
            windows.append(AxisWindow(y_size, x_size, tap_count, 1, stride, -dilation, -low))
        else:
            windows.append(AxisWindow(x_size, y_size, tap_count, stride, 1, dilation, low))
    if conv.result_role == "x":
        x, w, y, sizes = map(_swap_channel_axes, (y, w, x, sizes))
    windows_by_axis = dict(zip(SPATIAL, windows, strict=True))
    sizes |= {axis: window.cell_count for axis, window in windows_by_axis.items()}
    return LoopNest(conv, sizes, windows_by_axis, x, w, y)


def _swap_channel_axes(shape: Shape) -> dict[str, int]:
    return {{IN: OUT, OUT: IN}.get(axis, axis): value for axis, value in shape.items()}
