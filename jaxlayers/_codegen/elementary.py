"""Elementary functions of vectors, accurate to a few ulps of float32."""

import math
from collections.abc import Sequence

from jaxlayers._codegen.bits import bitcast_to_float, bitcast_to_int
from jaxlayers._codegen.emitter import get_builder
from jaxlayers._codegen.values import Vector, clamp, is_finite, multiply_add, splat, sqrt, where

__all__ = ["exp", "log", "rsqrt", "sqrt"]

_MANTISSA_BITS, _SQRT_HALF_BITS = 23, 0x3F3504F3
# Subtracting half of a float's bits from this constant negates and halves its exponent, giving its rsqrt to 3.5%.
_RSQRT_MAGIC = 0x5F3759DF
# Adding this to a small float rounds it to an integer, which is left in the low bits of the mantissa.
_ROUNDING_SHIFT = 1.5 * 2**_MANTISSA_BITS
# Cody-Waite split of ln 2: the product of the high part and any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_MIN_EXP_ARGUMENT, _MAX_EXP_ARGUMENT = -126 * math.log(2), 128 * math.log(2)
_EXP_DEGREE = 6  # its Taylor series is then accurate to about an ulp, up to ln(2) / 2


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Uses Horner's method. `coefficients` start with the constant term."""
    result = splat(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, splat(coefficient))
    return result


def rsqrt(x: Vector) -> Vector:
    """Needs a positive `x`. Refining an estimate leaves the slow divider free for other operations."""
    bits = bitcast_to_int(x)
    root = bitcast_to_float(get_builder().sub(bits.type(_RSQRT_MAGIC), get_builder().lshr(bits, bits.type(1))))
    for series in ([1 / 2, 3 / 8], [1 / 2]):  # the Taylor series of ((1 - error) ** -0.5 - 1) / error
        error = multiply_add(x * root, root * -1, splat(1))
        root = multiply_add(root * error, _evaluate_polynomial(error, series), root)
    return where(x.equals(math.inf), splat(0), root)


def log(x: Vector) -> Vector:
    """Needs a positive `x`, which it splits into a power of two and a mantissa near 1."""
    builder, bits = get_builder(), bitcast_to_int(x)
    exponent = builder.ashr(builder.sub(bits, bits.type(_SQRT_HALF_BITS)), bits.type(_MANTISSA_BITS))
    mantissa = bitcast_to_float(builder.sub(bits, builder.shl(exponent, bits.type(_MANTISSA_BITS))))
    ratio = (mantissa - 1) / (mantissa + 1)
    # log(mantissa) = 2 * artanh(ratio)
    mantissa_log = ratio * _evaluate_polynomial(ratio * ratio, [2 / power for power in (1, 3, 5, 7, 9)])
    is_in_range, float_exponent = is_finite(x), Vector(builder.sitofp(exponent, x.ir_value.type))
    return where(is_in_range, multiply_add(float_exponent, math.log(2), mantissa_log), x)


def exp(x: Vector) -> Vector:
    """Multiplies a power of two by the Taylor series of the reduced argument."""
    builder, clamped = get_builder(), clamp(x, splat(_MIN_EXP_ARGUMENT), splat(_MAX_EXP_ARGUMENT))
    shifted = multiply_add(clamped, 1 / math.log(2), splat(_ROUNDING_SHIFT))
    exponent, bits = shifted - _ROUNDING_SHIFT, bitcast_to_int(shifted)
    reduced = multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, clamped))
    series = _evaluate_polynomial(reduced, [1 / math.factorial(n) for n in range(_EXP_DEGREE + 1)])
    # Adds to the exponent field instead of multiplying, because the largest results need 2**128, which overflows.
    result = bitcast_to_float(builder.add(bitcast_to_int(series), builder.shl(bits, bits.type(_MANTISSA_BITS))))
    infinity_or_nan = x * math.inf
    return where(x < _MIN_EXP_ARGUMENT, splat(0), where(x < _MAX_EXP_ARGUMENT, result, infinity_or_nan))
