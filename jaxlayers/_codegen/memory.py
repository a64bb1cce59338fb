"""References into strided arrays, and each thread's scratch memory."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxlayers._codegen.emitter import FLOAT, INT16, INT32, VOID, emit_call, get_builder, get_emitter
from jaxlayers._codegen.shapes import CACHE_LINE_BYTES, FLOAT_BYTES, Shape, compute_extent, compute_strides
from jaxlayers._codegen.values import Index, Int, Position, Vector, emit_splat, make_lane_indices, make_lane_mask, to_ir
from jaxlayers._core.integers import round_up

FLOAT32, BFLOAT16, FLOAT16 = (np.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16))
_ELEMENT_TYPES = {FLOAT32: FLOAT, BFLOAT16: INT16, FLOAT16: INT16}


@dataclasses.dataclass(frozen=True)
class Ref:
    """An address in an array, with a stride for each named axis. Nothing checks its bounds.

    It loads and stores vectors of float32, converting from and to `dtype`.
    """

    pointer: ir.Value
    dtype: np.dtype
    strides: Shape = dataclasses.field(default_factory=dict)
    offset: int = 0  # in elements. It is separate from the pointer, so that constant offsets emit no instruction

    def view(self, strides: Shape) -> "Ref":
        return Ref(self.pointer, self.dtype, strides, self.offset)

    def offset_by(self, element_count: Int) -> "Ref":
        if isinstance(element_count, int):
            return Ref(self.pointer, self.dtype, self.strides, self.offset + element_count)
        return Ref(self._offset_pointer(element_count), self.dtype, self.strides, self.offset)

    def at(self, position: Position | None = None, /, **indices: Int) -> "Ref":
        """Moves along the named axes. An axis that the array lacks is broadcast, so its index is ignored."""
        offsets = [index * self.strides.get(axis, 0) for axis, index in {**(position or {}), **indices}.items()]
        static_offset = sum(offset for offset in offsets if isinstance(offset, int))
        return self.offset_by(static_offset).offset_by(sum(offset for offset in offsets if isinstance(offset, Index)))

    def load(self, count: Int | None = None) -> Vector:
        """Loads a whole vector, or `count` elements followed by zeros."""
        lane_count, element_type = get_emitter().lane_count, _ELEMENT_TYPES[self.dtype]
        vector_type = ir.VectorType(element_type, lane_count)
        if isinstance(count, Index):
            name = f"llvm.masked.load.v{lane_count}{element_type.intrinsic_name}.p0"
            address, mask = self._compute_address(), make_lane_mask(count).ir_value
            loaded = emit_call(name, vector_type, address, INT32(1), mask, vector_type(None))
        elif count is None or count >= lane_count:
            loaded = get_builder().load(self._compute_address(), typ=vector_type, align=1)
        else:
            prefix = get_builder().load(self._compute_address(), typ=ir.VectorType(element_type, count), align=1)
            indices = make_lane_indices([min(lane, count) for lane in range(lane_count)])
            loaded = get_builder().shuffle_vector(prefix, prefix.type(None), indices)
        return Vector(_convert_to_float32(loaded, self.dtype))

    def load_splat(self) -> Vector:
        """Loads one element into every lane."""
        scalar = get_builder().load(self._compute_address(), typ=_ELEMENT_TYPES[self.dtype], align=1)
        return Vector(_convert_to_float32(emit_splat(scalar, get_emitter().lane_count), self.dtype))

    def load_along(self, axis: str) -> Vector:
        """Loads a vector whose lanes run along `axis`, which is the array's innermost axis or is broadcast."""
        return self.load() if axis in self.strides else self.load_splat()

    def store(self, value: Vector, count: Int | None = None) -> None:
        """Stores a whole vector, or its first `count` lanes."""
        lane_count, converted = get_emitter().lane_count, _convert_from_float32(value.ir_value, self.dtype)
        if isinstance(count, Index):
            name = f"llvm.masked.store.v{lane_count}{converted.type.element.intrinsic_name}.p0"
            emit_call(name, VOID, converted, self._compute_address(), INT32(1), make_lane_mask(count).ir_value)
            return
        if count is not None and count < lane_count:
            converted = get_builder().shuffle_vector(converted, converted, make_lane_indices(range(count)))
        get_builder().store(converted, self._compute_address(), align=1)

    def prefetch(self) -> None:
        """Prefetches this address into the L2 cache. It may lie outside the array."""
        read_access, l2_locality, data_cache = INT32(0), INT32(2), INT32(1)
        emit_call("llvm.prefetch.p0", VOID, self._compute_address(), read_access, l2_locality, data_cache)

    def _compute_address(self) -> ir.Value:
        return self._offset_pointer(self.offset) if self.offset else self.pointer

    def _offset_pointer(self, element_count: Int) -> ir.Value:
        return get_builder().gep(self.pointer, [to_ir(element_count)], source_etype=_ELEMENT_TYPES[self.dtype])


def _convert_to_float32(stored: ir.Value, dtype: np.dtype) -> ir.Value:
    if dtype == FLOAT32:
        return stored
    builder = get_builder()
    f16, f32, i32 = (ir.VectorType(element, stored.type.count) for element in (ir.HalfType(), FLOAT, INT32))
    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(stored, f16), f32)
    return builder.bitcast(builder.shl(builder.zext(stored, i32), i32(16)), f32)


def _convert_from_float32(value: ir.Value, dtype: np.dtype) -> ir.Value:
    if dtype == FLOAT32:
        return value
    builder = get_builder()
    f16, i16, i32 = (ir.VectorType(element, value.type.count) for element in (ir.HalfType(), INT16, INT32))
    if dtype == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, f16), i16)
    # A bfloat16 is the upper half of a float32. Adding 0x7FFF and that half's lowest bit rounds to nearest even.
    bits = builder.bitcast(value, i32)
    lowest_bit = builder.and_(builder.lshr(bits, i32(16)), i32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, i32(0x7FFF)), lowest_bit), i32(16))
    quiet_nan = i32(0x7FC0)
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), quiet_nan, rounded), i16)


def allocate_scratch(shape: Shape, *padded_axes: str) -> Ref:
    """Allocates uninitialised, thread-private float32 memory with the strides of `compute_strides`.

    A whole vector can be loaded or stored at any element, including the last.
    """
    emitter, strides = get_emitter(), compute_strides(shape, *padded_axes)
    offset = emitter.scratch_bytes // FLOAT_BYTES
    emitter.scratch_bytes += round_up(compute_extent(strides, shape) * FLOAT_BYTES, CACHE_LINE_BYTES) + CACHE_LINE_BYTES
    emitter.peak_scratch_bytes = max(emitter.peak_scratch_bytes, emitter.scratch_bytes)
    return Ref(emitter.scratch, FLOAT32, strides, offset)


@contextlib.contextmanager
def open_scratch_scope() -> Iterator[None]:
    """Frees the scratch that is allocated inside the context when it exits."""
    allocated_bytes = get_emitter().scratch_bytes
    yield
    get_emitter().scratch_bytes = allocated_bytes
