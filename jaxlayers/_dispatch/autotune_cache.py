"""The on-disk cache of autotune results.

Each result is a separate file that is replaced atomically, so concurrent writers need no lock.
"""

import dataclasses
import hashlib
import json
import os
import uuid
from pathlib import Path

import jax

from jaxlayers._core.version import __version__
from jaxlayers._dispatch.descriptor import OpDescriptor
from jaxlayers._dispatch.report import Row
from jaxlayers._dispatch.target import Target

# Results that were not written to disk, keyed by directory and file name.
_unsaved_rows: dict[tuple[Path | None, str], Row] = {}


def get_cache_directory() -> Path | None:
    """Returns the cache directory, or None if it would be under a home directory that this user does not have."""
    try:
        if path := os.environ.get("JAXLAYERS_CACHE_DIR"):
            return Path(path).expanduser()
        from platformdirs import user_cache_path

        return user_cache_path("jaxlayers")
    except RuntimeError:
        return None


def load_result(op: OpDescriptor, target: Target) -> Row | None:
    """Returns the cached result, or None if it is missing or corrupt. The caller must check for stale names."""
    key = directory, name = get_cache_directory(), _get_file_name(op, target)
    if key in _unsaved_rows or directory is None or not _is_single_process():
        return _unsaved_rows.get(key)
    try:
        row = Row(**json.loads((directory / name).read_text("utf-8")))
        seconds = {name: float(time) for name, time in row.seconds.items()}
        return dataclasses.replace(row, seconds=seconds, dropped=dict(row.dropped), choice=str(row.choice))
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def save_result(op: OpDescriptor, target: Target, row: Row) -> OSError | None:
    """Caches `row`. If the write fails, keeps `row` in memory and returns the error."""
    key = directory, name = get_cache_directory(), _get_file_name(op, target)
    _unsaved_rows[key] = row
    if not _is_single_process():
        return None
    if directory is None:
        return FileNotFoundError("this user has no home directory. Set JAXLAYERS_CACHE_DIR to an absolute path")
    path = directory / name
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_text(json.dumps(dataclasses.asdict(row), indent=1), "utf-8")
        temporary_path.replace(path)
    except OSError as error:
        return error
    _unsaved_rows.pop(key, None)  # so that deleting the directory invalidates the result
    return None


def _get_file_name(op: OpDescriptor, target: Target) -> str:
    versions = f"jaxlayers {__version__} jax {jax.__version__} jaxlib {jax.lib.__version__}"
    key = f"{op.cache_key} for {target} on {target.device_kind} {target.cpu_info} with {versions}"
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _is_single_process() -> bool:
    """Returns whether the disk cache is usable. A job's processes must agree, but their disks may differ."""
    return jax.process_count() == 1
