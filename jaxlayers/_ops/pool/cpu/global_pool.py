"""The kernels for global pooling, where the window is the whole image.

Both passes of max pooling call the same argmax kernel, so XLA runs it once in a program that has both.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from jax import Array, ShapeDtypeStruct

from jaxlayers._codegen import kernel
from jaxlayers._codegen.control_flow import Variable, loop, loop_chunks, when
from jaxlayers._codegen.copies import copy_block, loop_vectors
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.lanes import reduce_lanes
from jaxlayers._codegen.memory import FLOAT32, Ref, allocate_scratch
from jaxlayers._codegen.partition import make_block_phase
from jaxlayers._codegen.shapes import FLOATS_PER_LINE, compute_strides
from jaxlayers._codegen.tiling import BlockSlice, Grid
from jaxlayers._codegen.values import Int, Vector, is_nan, make_vector, maximum, minimum, splat, where
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.pool.cpu.argmax import ArgmaxState, max_with_nan
from jaxlayers._ops.pool.cpu.axis import make_axes
from jaxlayers._ops.pool.descriptor import PoolDescriptor

IMAGE, PIXEL, CHANNEL = "image", "pixel", "channel"
_MAX_PIXELS = 1 << 17  # one thread scans an image, and a larger image is better split across threads
_PIXEL_UNROLL = 8  # pixels per load and store of the argmax state; each is one memory stream
_MAX_BLOCK_CHANNELS = 1024  # keeps the argmax state in the L1 cache
_MAX_SUM_LENGTH = 128  # longer sums are split, because rounding error can grow linearly with length


def is_supported(pool: PoolDescriptor, cpu: CpuInfo) -> bool:
    pixel_count = math.prod(pool.image)
    is_global = pool.window == pool.image and not pool.is_dilated and not any(map(any, pool.padding))
    if pool.channels_first:
        return is_global and cpu.lane_count <= pixel_count <= _MAX_PIXELS
    # BlockedPool is as fast for a channels-last sum.
    return is_global and pool.reduction == "max" and pixel_count <= _MAX_PIXELS


class GlobalPool:
    """Vectorizes over channels if they are last. Otherwise each channel is an image, vectorized over its pixels."""

    def __init__(self, pool: PoolDescriptor, cpu: CpuInfo) -> None:
        self._pool, self._cpu, self._pixel_count = pool, cpu, math.prod(pool.image)
        images, channels = math.prod(pool.batch), pool.channels
        if pool.channels_first:
            images, channels = images * channels, 1
        self._x_strides = compute_strides({IMAGE: images, PIXEL: self._pixel_count, CHANNEL: channels})
        self._y_strides = compute_strides({IMAGE: images, CHANNEL: channels})
        blocks_per_image = max(ceil_div(cpu.thread_count, images), ceil_div(channels, _MAX_BLOCK_CHANNELS))
        block_channels = min(round_up(ceil_div(channels, blocks_per_image), FLOATS_PER_LINE), channels)
        block_shape = {IMAGE: 1, CHANNEL: block_channels}
        self._grid = Grid({IMAGE: images, CHANNEL: channels}, block_shape, block_shape)
        self._scale = 1 / math.prod(axis.get_static_divisor(0) for axis in make_axes(pool) if axis.divisor_bounds)

    def call_kernel(self, *operands: Array) -> Array:
        def call_body(body: Callable[..., None], results: list[ShapeDtypeStruct], *inputs: Array) -> Sequence[Array]:
            phase = make_block_phase(self._grid, self._cpu, body)
            return kernel.call_kernel(Kernel([phase], results), self._cpu, *inputs)

        pool, result = self._pool, self._pool.results[0].memory_type
        if pool.reduction == "sum":
            return call_body(self._emit_gradient if pool.is_gradient else self._emit_sum, [result], *operands)[0]
        emit_argmax = self._emit_argmax_channels_first if pool.channels_first else self._emit_argmax_channels_last
        y_type = pool.y.memory_type
        y, indices = call_body(emit_argmax, [y_type, ShapeDtypeStruct(y_type.shape, FLOAT32)], operands[0])
        return call_body(self._emit_gradient, [result], indices, operands[1])[0] if pool.is_gradient else y

    def _emit_sum(self, block: BlockSlice, x: Ref, y: Ref) -> None:
        x, lane_count, total = x.view(self._x_strides).at(block.origin), self._cpu.lane_count, Variable(splat(0))
        for chunk_start, length in loop_chunks(self._pixel_count, _MAX_SUM_LENGTH * lane_count):
            partial_sum = Variable(splat(0))
            for offset, count in loop_chunks(length, lane_count):
                partial_sum.value += x.offset_by(chunk_start + offset).load(count)
            total.value += partial_sum.value
        y.view(self._y_strides).at(block.origin).store(reduce_lanes(total.value, Vector.__add__) * self._scale, 1)

    def _loop_pixel_vectors(self) -> Iterator[tuple[Int, Vector]]:
        """Yields each vector's offset and pixel indices. The last vector overlaps its predecessor to be full."""
        lane_count = self._cpu.lane_count
        pixels, last_start = Variable(make_vector(range(lane_count))), self._pixel_count - lane_count
        for start in loop(last_start, step=lane_count):
            yield start, pixels.value
            pixels.value += lane_count
        yield last_start, make_vector(range(last_start, self._pixel_count))

    def _emit_argmax_channels_first(self, block: BlockSlice, x: Ref, y: Ref, indices: Ref) -> None:
        x = x.view(self._x_strides).at(block.origin)
        y, indices = (buffer.view(self._y_strides).at(block.origin) for buffer in (y, indices))
        lane_state, lane_max = ArgmaxState(), Variable(splat(-math.inf))
        for start, pixels in self._loop_pixel_vectors():
            value = x.offset_by(start).load()
            lane_state.add_candidate(value, pixels)
            lane_max.value = max_with_nan(value, lane_max.value)
        image_max = reduce_lanes(lane_max.value, maximum)
        y.store(image_max, 1)
        tied_indices = where(lane_max.value.equals(image_max), lane_state.index.value, splat(math.inf))
        indices.store(reduce_lanes(tied_indices, minimum), 1)
        with when(is_nan(lane_max.value).any()):  # a NaN makes the argmax depend on scan order, so rescan serially
            state = ArgmaxState()
            for pixel in loop(self._pixel_count):
                state.add_candidate(x.offset_by(pixel).load_splat(), splat(pixel))
            y.store(splat(math.nan), 1)
            indices.store(state.index.value, 1)

    def _emit_argmax_channels_last(self, block: BlockSlice, x: Ref, y: Ref, indices: Ref) -> None:
        x, channels = x.view(self._x_strides).at(block.origin), {CHANNEL: block.size[CHANNEL]}
        initial_values = -math.inf, math.nan, 0  # of the maximum, ArgmaxState.best and ArgmaxState.index
        scratch = [allocate_scratch({CHANNEL: self._grid.block_shape[CHANNEL]}) for _ in initial_values]
        for refs, _ in loop_vectors(channels, *scratch):
            for ref, initial in zip(refs, initial_values, strict=True):
                ref.store(splat(initial))
        for start, length in loop_chunks(self._pixel_count, _PIXEL_UNROLL):
            assert isinstance(length, int)
            for (x_ref, max_ref, best_ref, index_ref), count in loop_vectors(channels, x.at({PIXEL: start}), *scratch):
                running_max, state = max_ref.load(), ArgmaxState(best_ref.load(), index_ref.load())
                for offset in range(length):
                    value = x_ref.at({PIXEL: offset}).load(count)
                    state.add_candidate(value, splat(start) + offset)
                    running_max = max_with_nan(value, running_max)
                for ref, value in (max_ref, running_max), (best_ref, state.best.value), (index_ref, state.index.value):
                    ref.store(value)
        copy_block(y.view(self._y_strides).at(block.origin), scratch[0], channels)
        copy_block(indices.view(self._y_strides).at(block.origin), scratch[2], channels)

    def _emit_gradient(self, block: BlockSlice, *buffers: Ref) -> None:
        """Routes dy to the argmax if `buffers` is (indices, dy, dx), and broadcasts it if `buffers` is (dy, dx)."""
        *indices, dy = (buffer.view(self._y_strides).at(block.origin) for buffer in buffers[:-1])
        dx = buffers[-1].view(self._x_strides).at(block.origin)
        if self._pool.channels_first:
            grad, argmax = dy.load_splat() * self._scale, indices[0].load_splat() if indices else None
            for start, pixels in self._loop_pixel_vectors():
                dx.offset_by(start).store(grad if argmax is None else where(argmax.equals(pixels), grad, splat(0)))
            return
        for pixel in loop(self._pixel_count):
            index, arrays = splat(pixel), (*indices, dy, dx.at({PIXEL: pixel}))
            for (index_ref, dy_ref, dx_ref), count in loop_vectors({CHANNEL: block.size[CHANNEL]}, *arrays):
                dx_ref.store(where(index_ref.load(count).equals(index), dy_ref.load(count), splat(0)), count)
