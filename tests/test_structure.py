"""Imports follow the package's layering, and importing the library has no side effects."""

import ast
import graphlib
import subprocess
import sys
import typing

import numpy as np
import pytest
from support.implementations import CONV_IMPLEMENTATIONS
from support.paths import REPOSITORY_ROOT

import jaxlayers as jl

MODULES = {
    ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("jaxlayers", "pallas_kernels")
    for path in (REPOSITORY_ROOT / package).rglob("*.py")
}
# A module may import its own package and those on later lines. Unlisted modules form the top level.
LEVELS = [
    ["jaxlayers._rewrite"],
    ["jaxlayers._ops"],
    ["jaxlayers._dispatch"],
    ["jaxlayers._codegen"],
    ["jaxlayers._core"],
    ["pallas_kernels"],
]


def find_imports(module):
    """Yields the modules that `module` imports, including inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


IMPORTS = {module: set(find_imports(module)) for module in MODULES}


def get_level(module):
    for level, packages in enumerate(LEVELS):
        for package in packages:
            if f"{module}.".startswith(f"{package}."):
                return level, package
    return -1, "top level"


def test_imports_follow_layering():
    pairs = [(module, imported) for module in MODULES for imported in IMPORTS[module] & MODULES.keys()]
    assert ("jaxlayers._ops.conv.api", "jaxlayers._core.arguments") in pairs
    assert [(a, b) for a, b in pairs if get_level(a) != get_level(b) and get_level(a)[0] >= get_level(b)[0]] == []


def test_imports_have_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # raises on a cycle
    assert order.index("jaxlayers._ops.conv.api") < order.index("jaxlayers")


def test_no_module_imports_jax_internals():
    assert [module for module in MODULES if any(name.startswith("jax._src") for name in IMPORTS[module])] == []


def test_import_initializes_no_backend_or_compiler():
    """JAX rejects a new device count once a back end is initialised. `accelerate` must not initialise one either."""
    code = (
        "import sys, jax, jaxlayers\n"
        "jaxlayers.accelerate()\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "print(len(jax.devices('cpu')), [name for name in sys.modules if name.endswith(('llvmlite', 'pallas.core'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY_ROOT, text=True) == "3 []\n"


@pytest.mark.parametrize(
    ("layer", "arguments"),
    [(jl.conv, [np.ones((1, 1, 1))]), (jl.lrn, []), (jl.max_pool, [1])],
    ids=["conv", "lrn", "pool"],
)
def test_type_annotation_lists_every_implementation(layer, arguments):
    names = typing.get_args(typing.get_type_hints(layer)["implementation"])
    with pytest.raises(ValueError, match="must be one of") as error:
        layer(np.ones((1, 1, 1)), *arguments, implementation="none")
    assert set(str(error.value).split('"')[1::2]) == {*names, "none"}


def test_implementation_table_lists_every_cpu_conv():
    names = typing.get_args(typing.get_type_hints(jl.conv)["implementation"])
    assert set(names) == {"auto", *CONV_IMPLEMENTATIONS, "pallas_gpu", "pallas_tpu"}
