"""Tracks the LLVM function to which a kernel adds its instructions."""

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar

from llvmlite import ir

BIT, BYTE, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()


@dataclasses.dataclass
class Emitter:
    builder: ir.IRBuilder
    lane_count: int
    scratch: ir.Value | None = None  # the address of the running thread's private memory
    scratch_bytes: int = 0  # currently allocated
    peak_scratch_bytes: int = 0


_current_emitter: ContextVar[Emitter] = ContextVar("emitter")
get_emitter = _current_emitter.get


def get_builder() -> ir.IRBuilder:
    return get_emitter().builder


@contextlib.contextmanager
def emit_function(function: ir.Function, lane_count: int) -> Iterator[Emitter]:
    """Adds the instructions that are emitted inside the context to `function`."""
    function.attributes.add("nounwind")
    token = _current_emitter.set(Emitter(ir.IRBuilder(function.append_basic_block()), lane_count))
    try:
        yield get_emitter()
    finally:
        _current_emitter.reset(token)


def emit_call(name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls the LLVM intrinsic or C library function `name`, declaring it on first use."""
    module = get_builder().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(return_type, [argument.type for argument in arguments]), name)
    return get_builder().call(module.globals[name], arguments)
