"""Checks the ctypes structures of the XLA FFI against the C header that the installed jaxlib ships."""

import ctypes
import re
from pathlib import Path

import jax
import pytest

from jaxlayers._codegen import ffi

HEADER = re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8"))
SCALAR_TYPES = {"size_t": ctypes.c_size_t, "int": ctypes.c_int, "int64_t": ctypes.c_int64, "uint32_t": ctypes.c_uint32}
STRUCTURES = [value for value in vars(ffi).values() if isinstance(value, type) and issubclass(value, ctypes.Structure)]


def parse_header_type(name):
    if name.endswith("*"):
        return ctypes.c_void_p
    if name in SCALAR_TYPES:
        return SCALAR_TYPES[name]
    if re.search(rf"typedef enum {{[^}}]*}} {name};", HEADER):
        return ctypes.c_int
    if alias := re.search(rf"typedef (\w+) {name};", HEADER):
        return parse_header_type(alias[1])
    body = re.search(rf"struct {name} {{([^}}]*)}}", HEADER)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", body)
    fields = [(field, parse_header_type(field_type)) for field_type, field in re.findall(r"(\w+\**) (\w+);", body)]
    assert len(fields) == body.count(";"), f"cannot parse every field of struct {name}"
    inherited = [field for field, _ in fields if field == "extension_base"]
    return type(name, (ctypes.Structure,), {"_anonymous_": inherited, "_fields_": fields})


def get_field_layout(structure, names):
    return {name: (getattr(structure, name).offset, getattr(structure, name).size) for name in names}


@pytest.mark.parametrize("structure", STRUCTURES, ids=lambda value: value.__name__)
def test_field_offsets_and_sizes_match_header(structure):
    header_structure = parse_header_type(structure.__name__)
    # Array fields are padding over unused members.
    used_fields = [name for name, field_type in structure._fields_ if not issubclass(field_type, ctypes.Array)]
    assert get_field_layout(structure, used_fields) == get_field_layout(header_structure, used_fields)


@pytest.mark.parametrize(
    "structure", [ffi.Version, ffi.Schedule, ffi.NumThreads, ffi.DestroyError], ids=lambda value: value.__name__
)
def test_kernel_allocated_structure_size_matches_header(structure):
    assert ctypes.sizeof(structure) == ctypes.sizeof(parse_header_type(structure.__name__))


def test_constants_match_header():
    def parse_constant(name):
        return int(re.search(rf"{name} (?:= )?(\d+)", HEADER)[1])

    assert parse_constant("XLA_FFI_Extension_Metadata") == ffi.METADATA_EXTENSION
    assert parse_constant("XLA_FFI_API_MAJOR") == ffi.MAJOR_VERSION
    assert parse_constant("XLA_FFI_API_MINOR") >= ffi.MINOR_VERSION
