"""What the lowered program shows about an operation, beyond its parameters. Finding nothing is always safe."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

ir = mlir.ir
_FLOATS = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16}


class Padded(NamedTuple):
    value: ir.Value
    shape: tuple[int, ...]
    config: list[tuple[int, int, int]]  # as `lax.pad` takes it


def before_zero_padding(value: ir.Value) -> Padded | None:
    """The array that was padded with zeros to make this one, if any."""
    pad = _producer(value, "stablehlo.pad")
    if pad is None or not _is_zero(pad.operands[1]):
        return None
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    lows, highs, interiors = (list(ir.DenseI64ArrayAttr(pad.attributes[name])) for name in names)
    unpadded = pad.operands[0]
    return Padded(unpadded, _shape(unpadded), list(zip(lows, highs, interiors, strict=True)))


def made_by(value: ir.Value) -> tuple[str | None, list[ir.Value]]:
    """The name of the operation that made it, without its dialect, and that operation's operands."""
    if isinstance(value.owner, ir.Block):
        return None, []
    operation = value.owner.operation
    dialect, _, name = operation.name.partition(".")
    return name if dialect in ("stablehlo", "chlo") else None, list(operation.operands)


class Source(NamedTuple):
    """An array from which a float32 one was made by broadcasting or widening, or else that one itself."""

    value: ir.Value
    shape: tuple[int, ...]
    dtype: np.dtype
    spread: tuple[int, ...]  # its shape, with a 1 for each axis that it gained
    uses: int  # of the float32 one, or of what it widens, by the operations that have been lowered so far


def source_of(value: ir.Value) -> Source:
    spread, uses = _shape(value), len(list(value.uses))
    if (broadcast := _producer(value, "stablehlo.broadcast_in_dim")) is not None:
        axes = list(ir.DenseI64ArrayAttr(broadcast.attributes["broadcast_dimensions"]))
        if axes == sorted(axes):
            value = broadcast.operands[0]
            sizes = dict(zip(axes, _shape(value), strict=True))
            spread = tuple(sizes.get(axis, 1) for axis in range(len(spread)))
    elif (convert := _producer(value, "stablehlo.convert")) is not None and _element(convert.operands[0]) in _FLOATS:
        value = convert.operands[0]
        uses += len(list(value.uses)) - 1
    return Source(value, _shape(value), np.dtype(_FLOATS[_element(value)]), spread, uses)


def is_never_fused(value: ir.Value) -> bool:
    """Whether it comes from a kernel, a matmul or a conv, whose result XLA always writes to memory."""
    operation, operands = made_by(value)
    if operation == "reshape":
        return is_never_fused(operands[0])
    return operation in ("custom_call", "dot_general", "convolution")


def _shape(value: ir.Value) -> tuple[int, ...]:
    return tuple(ir.ShapedType(value.type).shape)


def _element(value: ir.Value) -> str:
    return str(ir.ShapedType(value.type).element_type)


def _producer(value: ir.Value, name: str) -> ir.Operation | None:
    owner = value.owner
    return owner.operation if not isinstance(owner, ir.Block) and owner.operation.name == name else None


def _is_zero(scalar: ir.Value) -> bool:
    constant = _producer(scalar, "stablehlo.constant")
    if constant is None:
        return False
    return ir.FloatAttr(ir.DenseElementsAttr(constant.attributes["value"]).get_splat_value()).value == 0
