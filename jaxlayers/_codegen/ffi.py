"""The parts of XLA's foreign function interface that kernels use, as declared in jaxlib's xla/ffi/api/c_api.h.

Fields are only ever appended to those structures, so each is truncated after the last field in use.
"""

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from llvmlite import ir

from jaxlayers._codegen import structs
from jaxlayers._codegen.control_flow import when
from jaxlayers._codegen.emitter import INT32, INT64, POINTER, VOID, get_builder
from jaxlayers._codegen.structs import get_field_address, is_non_null, load_pointer, offset_bytes, store_field
from jaxlayers._codegen.values import Condition, Int

# The API version of these structures. XLA accepts a handler that was built for an earlier minor version.
MAJOR_VERSION, MINOR_VERSION = 0, 3
METADATA_EXTENSION = 1


def _define_structure(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": [("struct_size", c_size_t), *fields.items()]})


def _define_extensible(name: str, **fields: Any) -> Any:
    return _define_structure(name, extension_start=c_void_p, **fields)


Version = _define_extensible("XLA_FFI_Api_Version", major_version=c_int, minor_version=c_int)
Metadata = _define_structure("XLA_FFI_Metadata", api_version=Version, traits=c_uint32)
Extension = _define_structure("XLA_FFI_Metadata_Extension", type=c_int, next=c_void_p, metadata=c_void_p)
Buffer = _define_extensible("XLA_FFI_Buffer", dtype=c_int, data=c_void_p)
Arguments = _define_extensible("XLA_FFI_Args", size=c_int64, types=c_void_p, args=c_void_p)
Results = _define_extensible("XLA_FFI_Rets", size=c_int64, types=c_void_p, rets=c_void_p)
CallFrame = _define_extensible(
    "XLA_FFI_CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int, args=Arguments, rets=Results
)
Schedule = _define_extensible("XLA_FFI_ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
NumThreads = _define_extensible("XLA_FFI_ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)
DestroyError = _define_extensible("XLA_FFI_Error_Destroy_Args", error=c_void_p)
Api = _define_extensible(
    "XLA_FFI_Api",
    api_version=Version,
    skipped_before_destroy=c_void_p * 3,
    XLA_FFI_Error_Destroy=c_void_p,
    skipped_before_schedule=c_void_p * 8,
    XLA_FFI_ThreadPool_Schedule=c_void_p,
    XLA_FFI_ThreadPool_NumThreads=c_void_p,
)


def handle_metadata_request(frame: ir.Value) -> None:
    """Returns from the handler with its API version if XLA asks for that, as it does on registration."""
    builder, extension = get_builder(), load_pointer(frame, CallFrame.extension_start)
    with builder.if_then(is_non_null(extension).ir_value):
        extension_type = builder.load(get_field_address(extension, Extension.type), typ=INT32)
        with builder.if_then(builder.icmp_signed("==", extension_type, INT32(METADATA_EXTENSION))):
            metadata = load_pointer(extension, Extension.metadata)
            version = get_field_address(metadata, Metadata.api_version)
            _fill_structure(version, Version, major_version=INT32(MAJOR_VERSION), minor_version=INT32(MINOR_VERSION))
            store_field(metadata, Metadata.traits, INT32(0))
            builder.ret(POINTER(None))


def load_buffer_data(buffers: ir.Value, index: Int) -> ir.Value:
    """Returns the data pointer of element `index` in an array of pointers to `Buffer`."""
    buffer = get_builder().load(offset_bytes(buffers, index * structs.POINTER_BYTES), typ=POINTER)
    return load_pointer(buffer, Buffer.data)


def call_thread_pool(frame: ir.Value, function: Any, args_type: Any, **fields: ir.Value) -> Condition:
    """Calls the `Api` field `function`, and returns whether it failed, as it does where XLA has no thread pool."""
    error = _call_api(frame, function, POINTER, args_type, ctx=load_pointer(frame, CallFrame.ctx), **fields)
    has_failed = is_non_null(error)
    with when(has_failed):
        _call_api(frame, Api.XLA_FFI_Error_Destroy, VOID, DestroyError, error=error)
    return has_failed


def _call_api(frame: ir.Value, function: Any, return_type: ir.Type, args_type: Any, **fields: ir.Value) -> ir.Value:
    args = structs.allocate_on_stack(args_type)
    _fill_structure(args, args_type, **fields)
    address = load_pointer(load_pointer(frame, CallFrame.api), function)
    return structs.call_indirect(address, ir.FunctionType(return_type, [POINTER]), args)


def _fill_structure(address: ir.Value, c_type: Any, **fields: ir.Value) -> None:
    header = {"struct_size": INT64(ctypes.sizeof(c_type)), "extension_start": POINTER(None)}
    for name, value in (header | fields).items():
        store_field(address, getattr(c_type, name), value)
