"""Validates and resolves the `precision` argument, in every format that lax accepts."""

import jax
from jax import lax

from jaxlayers._core import arguments

_DotAlgorithm = lax.DotAlgorithm | lax.DotAlgorithmPreset
PrecisionLike = lax.Precision | str | tuple[lax.Precision, lax.Precision] | tuple[str, str] | _DotAlgorithm | None

_LEVEL_NAMES = ("default", "high", "highest", "fastest", "bfloat16", "bfloat16_3x", "tensorfloat32", "float32")


def check_precision(api_name: str, value: object) -> PrecisionLike:
    """Validates `value` and converts its strings to `lax.Precision`."""
    if value is None or isinstance(value, _DotAlgorithm):
        return value
    if isinstance(value, tuple | list) and len(value) == 2:
        return _check_level(api_name, value[0]), _check_level(api_name, value[1])
    return _check_level(api_name, value)


def _check_level(api_name: str, value: object) -> lax.Precision:
    if value is None or isinstance(value, lax.Precision):
        return value or lax.Precision.DEFAULT
    return lax.Precision(arguments.check_choice(api_name, "precision", value, _LEVEL_NAMES))


def is_dot_algorithm(precision: PrecisionLike) -> bool:
    """Returns whether a validated `precision`, or JAX's default if it is None, specifies a dot algorithm."""
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    return isinstance(precision, _DotAlgorithm) or precision in lax.DotAlgorithmPreset.__members__


def resolve_conv_precision(precision: PrecisionLike) -> lax.Precision:
    """Returns a conv's level for a validated `precision`. Call it while tracing, when JAX's default is in scope."""
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    if isinstance(precision, lax.Precision) or precision in _LEVEL_NAMES:
        return lax.Precision(precision)
    if type(precision) is tuple:  # one for each operand; a `DotAlgorithm` is a tuple too
        return max(map(lax.Precision, precision), key=lambda level: level.value)
    return lax.Precision.DEFAULT  # as in lax's conv, which ignores a dot algorithm
