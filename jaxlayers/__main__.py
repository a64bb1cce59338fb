"""`python -m jaxlayers script.py ARGS` runs an unchanged script after `accelerate()`."""

import argparse
import builtins
import importlib.util
import io
import logging
import pkgutil
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from jaxlayers._dispatch.registry import LOGGER
from jaxlayers._rewrite.hook import accelerate


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jaxlayers",
        usage="%(prog)s [-v] (script.py | -m module) [ARGS ...]",
        description="Runs a Python program with lax's convs, pools and tall-skinny matmuls on generated CPU kernels.",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log each op's implementation and the reason")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script to run")
    program = options.command[0]
    if not options.is_module and not Path(program).exists():
        parser.error(f"there is no script {program}. To run a module, put -m before its name")
    if options.is_module and not importlib.util.find_spec(program.partition(".")[0]):
        parser.error(f"there is no module {program}")
    if options.verbose:
        _enable_debug_log()
    accelerate()
    sys.argv = options.command
    module, code = _load_module(program) if options.is_module else _load_script(Path(program).absolute())
    # runpy would restore the previous __main__ before the program's threads and atexit handlers have run, so
    # they could not pickle its classes.
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _load_module(name: str) -> tuple[ModuleType, CodeType]:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__")
    module, code = _load_spec(spec, name)
    sys.argv[0] = module.__file__ or name
    return module, code


def _load_script(path: Path) -> tuple[ModuleType, CodeType]:
    """Loads `path` as the interpreter does: as source, bytecode, or a directory or zip file with a __main__.py."""
    del sys.path[: 0 if sys.flags.safe_path else 1]  # `python -m` prepended the working directory
    if importer := pkgutil.get_importer(str(path)):
        sys.path.insert(0, str(path))
        return _load_spec(importer.find_spec("__main__"), f"__main__ in {path}")
    if not sys.flags.safe_path:
        sys.path.insert(0, str(path.resolve().parent))
    module = ModuleType("__main__")
    vars(module).update(__file__=str(path), __loader__=SourceFileLoader("__main__", str(path)))
    contents = path.read_bytes()
    return module, pkgutil.read_code(io.BytesIO(contents)) or compile(contents, path, "exec")


def _load_spec(spec: Any, name: str) -> tuple[ModuleType, CodeType]:
    if spec is None:
        sys.exit(f"python -m jaxlayers: there is no module {name}")
    return importlib.util.module_from_spec(spec), spec.loader.get_code(spec.name)


def _enable_debug_log() -> None:
    """Logs to stderr through a dedicated handler, which leaves the program's logging configuration unchanged."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("jaxlayers: %(message)s"))
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.DEBUG)
    LOGGER.propagate = False


if __name__ == "__main__":
    main()
