"""Deletes a checkpoint step only if Orbax wrote every file in it."""

import re
from pathlib import Path

METADATA_PATH = Path("run/metadata")
_ORBAX_ENTRY_PATTERN = re.compile(
    r"""
    _CHECKPOINT_METADATA | run | run/metadata | state | state/_METADATA
    | (run/ | state/)? commit_success\.txt
    | state/ocdbt\.process_0
    | state/(ocdbt\.process_0/)? (manifest\.ocdbt | d | d/[0-9a-f]{32})
    """,
    re.VERBOSE,
)


def delete_unmodified_step(step_directory: Path) -> bool:
    """Deletes `step_directory` unless it has a foreign file or a symlink. Returns whether it was deleted."""
    entries = sorted(step_directory.rglob("*"), reverse=True)  # a directory sorts after its contents
    if step_directory.is_symlink() or not all(_is_orbax_entry(entry, step_directory) for entry in entries):
        return False
    # The metadata is deleted last, so that after an interruption the run still recognises the step as its own.
    final_entries = [step_directory / METADATA_PATH, step_directory / METADATA_PATH.parent, step_directory]
    for entry in [entry for entry in entries if entry not in final_entries] + final_entries:
        if entry.is_dir():
            entry.rmdir()
        else:
            entry.unlink()
    return True


def _is_orbax_entry(entry: Path, step_directory: Path) -> bool:
    return not entry.is_symlink() and bool(_ORBAX_ENTRY_PATTERN.fullmatch(entry.relative_to(step_directory).as_posix()))
