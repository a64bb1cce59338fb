"""Loops, branches, variables and constant tables.

A kernel's Python function runs once, at generation time. Python's own loops are therefore unrolled, while
`for i in loop(n)` runs its body once and emits a loop. Never `break` or `return` from such a body.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jaxlayers._codegen.emitter import BYTE, INT64, POINTER, emit_call, get_builder
from jaxlayers._codegen.values import Bool, Index, Int, Vector, is_equal, to_ir

# Given this trip count as a branch weight, LLVM spills the values that only live across a loop, and none that it uses.
_HOT_LOOP_WEIGHT = 2000


class Variable[T: (Int, Vector)]:
    """A mutable index or vector that is carried across loops and branches. LLVM promotes it to a register."""

    def __init__(self, initial_value: T) -> None:
        self._value_type: Any = Vector if isinstance(initial_value, Vector) else Index
        self._ir_type = to_ir(initial_value).type
        with get_builder().goto_entry_block():
            self._stack_slot = get_builder().alloca(self._ir_type)
        self.value: T = initial_value

    @property
    def value(self) -> T:
        return self._value_type(get_builder().load(self._stack_slot, typ=self._ir_type))

    @value.setter
    def value(self, new_value: T) -> None:
        get_builder().store(to_ir(new_value), self._stack_slot)


@contextlib.contextmanager
def when(condition: Bool) -> Iterator[None]:
    """Emits a body that runs only if `condition` holds."""
    if condition is True:
        yield
        return
    builder = get_builder()
    body, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(to_ir(condition), body, exit_block)
    builder.position_at_end(body)
    yield
    builder.branch(exit_block)
    builder.position_at_end(exit_block)


@contextlib.contextmanager
def loop_while(emit_condition: Callable[[], Bool]) -> Iterator[None]:
    builder = get_builder()
    header, body, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(to_ir(emit_condition()), body, exit_block)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(exit_block)


def loop(stop: Int, *, start: Int = 0, step: int = 1, never_empty: bool = False, hot: bool = False) -> Iterator[Int]:
    """Emits a loop over `range(start, stop, step)`. A `hot` loop gets registers first, and loop strength reduction."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    builder = get_builder()
    body, exit_block, preheader = builder.append_basic_block(), builder.append_basic_block(), builder.block
    builder.cbranch(to_ir(never_empty or start < stop), body, exit_block)
    builder.position_at_end(body)
    counter = builder.phi(INT64)
    counter.add_incoming(to_ir(start), preheader)
    yield Index(counter)
    next_index = Index(counter) + step
    if not hot:  # this no-op hides the counter from strength reduction, which takes a third of LLVM's time
        next_index = Index(emit_call("llvm.expect.i64", INT64, next_index.ir_value, INT64(0)))
    counter.add_incoming(next_index.ir_value, builder.block)
    branch = builder.cbranch(to_ir(next_index < stop), body, exit_block)
    if hot:
        branch.set_weights([_HOT_LOOP_WEIGHT, 1])
    builder.position_at_end(exit_block)


def loop_chunks(size: Int, chunk_size: int) -> Iterator[tuple[Int, Int]]:
    """Yields the start and length of each chunk: a loop over the full ones, of static length, then the remainder."""
    remainder = size % chunk_size
    for start in loop(size - remainder, step=chunk_size):
        yield start, chunk_size
    if (has_remainder := remainder > 0) is not False:
        with when(has_remainder):
            yield size - remainder, remainder


def switch_cases[T](index: Int, cases: Sequence[T]) -> Iterator[T]:
    """Emits the body once for each of `cases`, and runs the one for `cases[index]`."""
    if isinstance(index, int):
        yield cases[index]
        return
    for case_index, case in enumerate(cases):
        with when(is_equal(index, case_index)):
            yield case


class ConstantTable:
    """Integer constants that can be indexed at run time. An arithmetic progression is computed instead of loaded."""

    def __init__(self, entries: Sequence[int] | np.ndarray) -> None:
        self._entries = np.asarray(entries, np.int64)
        differences = set(np.diff(self._entries).tolist()) or {0}
        self._stride = differences.pop() if len(differences) == 1 else None

    def __getitem__(self, index: Int) -> Int:
        if self._stride is not None:
            return index * self._stride + int(self._entries[0])
        if isinstance(index, int):
            return int(self._entries[index])
        data = self._entries.tobytes()
        table = define_constant(get_builder().module, f"table_{hashlib.sha256(data).hexdigest()[:16]}", data)
        table.type = POINTER  # llvmlite gives a global a typed pointer
        address = get_builder().gep(table, [index.ir_value], source_etype=INT64)
        return Index(get_builder().load(address, typ=INT64, align=8))


def define_constant(module: ir.Module, name: str, data: bytes) -> ir.GlobalVariable:
    """Returns the private constant `name` of `module`, defining it as `data` on first use."""
    if name not in module.globals:
        constant = ir.GlobalVariable(module, ir.ArrayType(BYTE, len(data)), name)
        constant.initializer = constant.value_type(bytearray(data))
        constant.global_constant, constant.linkage, constant.align = True, "private", 8
    return module.globals[name]
