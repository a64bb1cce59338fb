"""Emits accesses to C structures, whose layouts are given by ctypes."""

import ctypes
from typing import Any

from llvmlite import ir

from jaxlayers._codegen.emitter import BYTE, INT64, POINTER, get_builder
from jaxlayers._codegen.values import Condition, Index, Int, to_ir

POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


def offset_bytes(address: ir.Value, byte_count: Int) -> ir.Value:
    return get_builder().gep(address, [to_ir(byte_count)], source_etype=BYTE)


def get_field_address(structure: ir.Value, field: Any, index: Int = 0) -> ir.Value:
    """Returns the address of `field`, or of element `index` if it is an array of pointers or of int64."""
    return offset_bytes(structure, field.offset + index * POINTER_BYTES)


def load_pointer(structure: ir.Value, field: Any) -> ir.Value:
    return get_builder().load(get_field_address(structure, field), typ=POINTER)


def load_int64(structure: ir.Value, field: Any, index: Int = 0) -> Int:
    return Index(get_builder().load(get_field_address(structure, field, index), typ=INT64))


def store_field(structure: ir.Value, field: Any, value: ir.Value, index: Int = 0) -> None:
    get_builder().store(value, get_field_address(structure, field, index))


def allocate_on_stack(c_type: Any) -> ir.Value:
    with get_builder().goto_entry_block():
        address = get_builder().alloca(BYTE, ctypes.sizeof(c_type))
    address.type, address.align = POINTER, ctypes.alignment(c_type)
    return address


def is_non_null(pointer: ir.Value) -> Condition:
    return Condition(get_builder().icmp_unsigned("!=", pointer, POINTER(None)))


def call_indirect(address: ir.Value, function_type: ir.FunctionType, *arguments: ir.Value) -> ir.Value:
    builder = get_builder()
    return builder.call(builder.inttoptr(builder.ptrtoint(address, INT64), function_type.as_pointer()), arguments)
