"""Validates arguments and converts them to hashable Python values.

`api_name` is the public function's name, which starts each error message, and `name` is the parameter's.
"""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

IntOrTuple = int | tuple[int, ...]
_ARRAY_TYPES = (np.ndarray, jax.Array, np.generic, float, int)


def make_type_error(api_name: str, name: str, value: object, expected: str) -> TypeError:
    if isinstance(value, jax.core.Tracer):
        return TypeError(
            f"{api_name}: {name} is a traced value, but it must be {expected} known at trace time. "
            "Pass a Python value: close over it, or list it in jax.jit's static_argnames."
        )
    shape = getattr(value, "shape", ())
    actual = f"an array of shape {shape}" if shape else repr(value)
    return TypeError(f"{api_name}: {name} must be {expected}, but got {actual:.80}.")


def check_arrays(api_name: str, **arrays: object) -> None:
    for name, value in arrays.items():
        if not isinstance(value, _ARRAY_TYPES):
            hint = " Convert it with jnp.asarray." if isinstance(value, list | tuple) else ""
            if isinstance(value, dict):
                hint = f" To pass a dict of parameters, write {api_name}(x, **params)."
            raise TypeError(f"{api_name}: {name} must be a JAX or NumPy array, but got {type(value).__name__}.{hint}")


def check_integer(api_name: str, name: str, value: Any, minimum: int | None = None) -> int:
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise make_type_error(api_name, name, value, "an int") from None
    if minimum is not None and value < minimum:
        raise ValueError(f"{api_name}: {name} must be at least {minimum}, but got {value}.")
    return value


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def check_integers(api_name: str, name: str, value: Any, minimum: int | None = 1) -> IntOrTuple:
    """Validates `value` as a single int or a sequence of ints."""
    if type(value) is not int and is_sequence(value):
        return tuple([check_integer(api_name, f"each of {name}", item, minimum) for item in value])
    return check_integer(api_name, name, value, minimum)


def check_real(api_name: str, name: str, value: Any, minimum: float = -math.inf) -> float:
    if type(value) is not float:
        is_scalar = getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer)
        number = value.item() if is_scalar else value
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise make_type_error(api_name, name, value, "a real number")
        value = float(number)
    if not math.isfinite(value):
        raise ValueError(f"{api_name}: {name} must be finite, but got {value}.")
    if value < minimum:
        raise ValueError(f"{api_name}: {name} must be at least {minimum:g}, but got {value}.")
    return value


def check_bool(api_name: str, name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise make_type_error(api_name, name, value, "True or False")
    return bool(value)


def check_key(api_name: str, key: object) -> None:
    """Raises unless `key` is a single key from `jax.random.key` or `jax.random.PRNGKey`."""
    if not isinstance(key, jax.Array | np.ndarray):
        actual = repr(key)
    elif key.dtype == np.uint32 and key.ndim == 1:
        return
    elif not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        actual = f"an array of shape {key.shape} and dtype {key.dtype}"
    elif key.ndim:
        raise ValueError(f"{api_name}: key must be one key, but got keys of shape {key.shape}. Index into them.")
    else:
        return
    raise TypeError(
        f"{api_name}: key, the first argument, must be a random key such as jax.random.key(0), but got {actual:.80}."
    )


def quote_names(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def check_choice[Name: str](api_name: str, name: str, value: object, choices: Collection[Name]) -> Name:
    if not isinstance(value, str):
        raise make_type_error(api_name, name, value, f"one of {quote_names(choices)}")
    for choice in choices:
        if choice == value:
            return choice
    raise ValueError(f'{api_name}: {name} must be one of {quote_names(choices)}, but got "{value}".')


def canonicalize_axis(api_name: str, axis: int, shape: tuple[int, ...], name: str = "x") -> int:
    """Returns `axis` as a non-negative index into `shape`."""
    if not -len(shape) <= axis < len(shape):
        hint = f"Use {-len(shape)} to {len(shape) - 1}." if shape else f"{name} needs at least one axis."
        raise ValueError(f"{api_name}: axis={axis} is out of range for {name} of shape {shape}. {hint}")
    return axis % len(shape)
