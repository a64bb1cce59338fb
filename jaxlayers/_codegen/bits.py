"""Operations on the bits of a vector's lanes."""

from llvmlite import ir

from jaxlayers._codegen.emitter import FLOAT, INT32, get_builder
from jaxlayers._codegen.values import Condition, Vector


def bitcast_to_int(value: Vector) -> ir.Value:
    return get_builder().bitcast(value.ir_value, ir.VectorType(INT32, value.ir_value.type.count))


def bitcast_to_float(bits: ir.Value) -> Vector:
    return Vector(get_builder().bitcast(bits, ir.VectorType(FLOAT, bits.type.count)))


def bitwise_and(lhs: Vector, rhs: Vector) -> Vector:
    return bitcast_to_float(get_builder().and_(bitcast_to_int(lhs), bitcast_to_int(rhs)))


def bitwise_or(lhs: Vector, rhs: Vector) -> Vector:
    return bitcast_to_float(get_builder().or_(bitcast_to_int(lhs), bitcast_to_int(rhs)))


def append_bit(word: Vector, bit: Condition) -> Vector:
    """Shifts each lane of `word` left by one, and sets its lowest bit to `bit`."""
    builder, bits = get_builder(), bitcast_to_int(word)
    return bitcast_to_float(builder.add(builder.add(bits, bits), builder.zext(bit.ir_value, bits.type)))


def has_set_bit(word: Vector) -> Condition:
    bits = bitcast_to_int(word)
    return Condition(get_builder().icmp_unsigned("!=", bits, bits.type(0)))
