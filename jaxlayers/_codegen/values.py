"""The run-time values of a kernel: indices, vectors and conditions.

A Python int or bool is a value that is known at generation time, and emits no instruction.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxlayers._codegen.emitter import BIT, FLOAT, INT32, INT64, emit_call, get_builder, get_emitter


class Value:
    def __init__(self, ir_value: ir.Value) -> None:
        self.ir_value = ir_value

    def __bool__(self) -> bool:
        raise TypeError(f"a run-time {type(self).__name__} has no Python truth value: use `when` or `where`")


class Condition(Value):
    """A boolean scalar, or a boolean for each lane."""

    def __and__(self, other: "Bool") -> "Condition":
        return Condition(get_builder().and_(self.ir_value, to_ir(other)))

    def __or__(self, other: "Bool") -> "Condition":
        return Condition(get_builder().or_(self.ir_value, to_ir(other)))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Condition":
        return Condition(get_builder().not_(self.ir_value))

    def any(self) -> "Condition":
        bitmask = get_builder().bitcast(self.ir_value, ir.IntType(self.ir_value.type.count))
        return Condition(get_builder().icmp_unsigned("!=", bitmask, bitmask.type(0)))


class Index(Value):
    """A signed 64-bit integer. Division and remainder need it to be non-negative."""

    def __add__(self, other: "Int") -> "Index":
        return self if _is_constant(other, 0) else Index(get_builder().add(self.ir_value, to_ir(other)))

    def __sub__(self, other: "Int") -> "Index":
        return self if _is_constant(other, 0) else Index(get_builder().sub(self.ir_value, to_ir(other)))

    def __rsub__(self, other: int) -> "Index":
        return Index(get_builder().sub(to_ir(other), self.ir_value))

    def __mul__(self, other: "Int") -> "Int":
        if _is_constant(other, 0):
            return 0
        return self if _is_constant(other, 1) else Index(get_builder().mul(self.ir_value, to_ir(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: int) -> "Index":
        return self if other == 1 else Index(get_builder().udiv(self.ir_value, to_ir(other)))

    def __mod__(self, other: int) -> "Int":
        return 0 if other == 1 else Index(get_builder().urem(self.ir_value, to_ir(other)))

    def __lt__(self, other: "Int") -> Condition:
        return Condition(get_builder().icmp_signed("<", self.ir_value, to_ir(other)))

    def __gt__(self, other: "Int") -> Condition:
        return Condition(get_builder().icmp_signed(">", self.ir_value, to_ir(other)))


class Vector(Value):
    """A float32 in each lane. No fast-math flag is set, so LLVM neither fuses nor reassociates operations."""

    def __add__(self, other: "Vector | float") -> "Vector":
        return Vector(get_builder().fadd(self.ir_value, splat(other).ir_value))

    def __sub__(self, other: "Vector | float") -> "Vector":
        return Vector(get_builder().fsub(self.ir_value, splat(other).ir_value))

    def __mul__(self, other: "Vector | float") -> "Vector":
        return Vector(get_builder().fmul(self.ir_value, splat(other).ir_value))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return Vector(get_builder().fdiv(self.ir_value, splat(other).ir_value))

    def __abs__(self) -> "Vector":
        return _call_intrinsic("fabs", self)

    def __lt__(self, other: "Vector | float") -> Condition:
        return self._compare_ordered("<", other)

    def __gt__(self, other: "Vector | float") -> Condition:
        return self._compare_ordered(">", other)

    def __ge__(self, other: "Vector | float") -> Condition:
        return self._compare_ordered(">=", other)

    def equals(self, other: "Vector | float") -> Condition:
        return self._compare_ordered("==", other)

    def _compare_ordered(self, predicate: str, other: "Vector | float") -> Condition:
        return Condition(get_builder().fcmp_ordered(predicate, self.ir_value, splat(other).ir_value))


Int = int | Index
Bool = bool | Condition
Position = Mapping[str, Int]  # an index, or a size, for each named axis


def _is_constant(value: Int, constant: int) -> bool:
    return isinstance(value, int) and value == constant


def to_ir(value: Value | int) -> ir.Value:
    if isinstance(value, Value):
        return value.ir_value
    return BIT(int(value)) if isinstance(value, bool) else INT64(value)


def make_lane_indices(indices: Sequence[int]) -> ir.Constant:
    return ir.VectorType(INT32, len(indices))(list(indices))


def emit_splat(scalar: ir.Value, lane_count: int) -> ir.Value:
    """Returns a vector with `scalar` in every lane."""
    vector = get_builder().insert_element(ir.VectorType(scalar.type, lane_count)(ir.Undefined), scalar, INT32(0))
    return get_builder().shuffle_vector(vector, vector, ir.VectorType(INT32, lane_count)(None))


def splat(value: Vector | Index | float) -> Vector:
    """Returns a vector with `value` in every lane. A vector is returned unchanged."""
    if isinstance(value, Vector):
        return value
    if isinstance(value, Index):
        return Vector(emit_splat(get_builder().sitofp(value.ir_value, FLOAT), get_emitter().lane_count))
    return make_vector([value] * get_emitter().lane_count)


def make_vector(lane_values: Iterable[float]) -> Vector:
    elements = [FLOAT(value) for value in np.array(list(lane_values), np.float32).tolist()]
    return Vector(ir.VectorType(FLOAT, get_emitter().lane_count)(elements))


def _call_intrinsic(name: str, *arguments: Vector) -> Vector:
    vector_type = arguments[0].ir_value.type
    return Vector(emit_call(f"llvm.{name}.v{vector_type.count}f32", vector_type, *map(to_ir, arguments)))


def multiply_add(lhs: Vector, rhs: Vector | float, addend: Vector) -> Vector:
    """Returns `lhs * rhs + addend`, rounded once."""
    return _call_intrinsic("fma", lhs, splat(rhs), addend)


def sqrt(value: Vector) -> Vector:
    return _call_intrinsic("sqrt", value)


def is_nan(value: Vector) -> Condition:
    return Condition(get_builder().fcmp_unordered("uno", value.ir_value, value.ir_value))


def is_finite(value: Vector) -> Condition:
    return abs(value) < np.inf


def is_equal(lhs: Int, rhs: Int) -> Bool:
    if isinstance(lhs, int) and isinstance(rhs, int):
        return lhs == rhs
    return Condition(get_builder().icmp_signed("==", to_ir(lhs), to_ir(rhs)))


def where[T: (Int, Vector)](condition: Bool, if_true: T, if_false: T) -> T:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    value_type: Any = Vector if isinstance(if_true, Vector) else Index
    return value_type(get_builder().select(condition.ir_value, to_ir(if_true), to_ir(if_false)))


def minimum[T: (Int, Vector)](lhs: T, rhs: T) -> T:
    """Returns `rhs` if either operand is NaN."""
    return where(lhs < rhs, lhs, rhs)


def maximum[T: (Int, Vector)](lhs: T, rhs: T) -> T:
    """Returns `rhs` if either operand is NaN."""
    return where(lhs > rhs, lhs, rhs)


def clamp[T: (Int, Vector)](value: T, low: T, high: T) -> T:
    """Limits `value` to the range from `low` to `high`. A NaN propagates."""
    return minimum(high, maximum(low, value))


def make_lane_mask(count: Int) -> Condition:
    """Returns a mask that is true in the first `count` lanes."""
    lane_count = get_emitter().lane_count
    limit = emit_splat(get_builder().trunc(to_ir(minimum(count, lane_count)), INT32), lane_count)
    return Condition(get_builder().icmp_signed("<", make_lane_indices(range(lane_count)), limit))


def shuffle_lanes(first: Vector, second: Vector, indices: Sequence[int]) -> Vector:
    """Returns the lanes at `indices` in the concatenation of `first` and `second`."""
    return Vector(get_builder().shuffle_vector(first.ir_value, second.ir_value, make_lane_indices(indices)))
