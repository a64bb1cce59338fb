"""Saves and resumes a run with Orbax. docs/examples.md specifies the format."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from common import checkpoint_files

FORMAT_VERSION = 1
History = list[dict[str, float]]  # the metrics of each epoch
ExplainDataMismatch = Callable[[str], str | None]
_LOCK_FILE_NAME = ".jaxlayers-examples.lock"
_UNREADABLE_MESSAGE = "is damaged, or was not saved by these examples"


class CheckpointManager:
    """Manages one run's checkpoints. A step is staged and then renamed, so the latest step is always complete.

    `settings` must match a checkpoint's for the run to resume. If the data hash differs, `explain_data_mismatch`
    receives the saved hash and returns the cause and its remedy, or None for the generic message.
    """

    def __init__(self, directory: Path, settings: dict[str, Any], explain_data_mismatch: ExplainDataMismatch) -> None:
        import orbax.checkpoint as ocp

        self._directory, self._settings, self._orbax_args = directory, settings, ocp.args
        self._explain_data_mismatch = explain_data_mismatch
        self._checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        # Orbax clears its output directory, so the staging directory's name is specific to this run.
        run_hash = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        self._staging_directory = directory / f".unfinished-{run_hash}"
        self._retained_steps: set[Path] = set()

    @contextlib.contextmanager
    def resume_run[Tree](self, initial_state: Tree) -> Iterator[tuple[Tree, History]]:
        """Locks the directory, and yields the latest state and history, or `initial_state` and an empty history.

        Exits if the directory is locked or belongs to another run.
        """
        import filelock

        lock = filelock.FileLock(self._directory / _LOCK_FILE_NAME, blocking=False)
        with contextlib.ExitStack() as exit_stack:
            with _exit_on_error(f"{self._directory} cannot store checkpoints"):
                self._directory.mkdir(parents=True, exist_ok=True)
                if not (self._directory / _LOCK_FILE_NAME).exists():
                    self._find_latest_step(initial_state)  # validate first, so a rejected directory gets no lock file
                try:
                    if os.access(self._directory, os.W_OK):  # a finished run can report from a read-only directory
                        exit_stack.enter_context(lock)
                except filelock.Timeout:
                    sys.exit(f"{self._directory} is in use by another run. Wait, or use another directory.")
                latest_step = self._find_latest_step(initial_state)
            yield self._restore_step(latest_step, initial_state) if latest_step else (initial_state, [])

    def save_step(self, step: int, state: Any, history: History) -> None:
        metadata = {
            "format": FORMAT_VERSION,
            "settings": self._settings,
            "shapes": _get_shapes(state),
            "history": history,
        }
        # NumPy arrays carry no sharding, so they load on any machine.
        items = {
            "state": self._orbax_args.StandardSave(jax.device_get(state)),
            "run": self._orbax_args.JsonSave(metadata),
        }
        staged_path, final_path = self._staging_directory / f"step_{step}", self._directory / f"step_{step}"
        with _exit_on_error(f"Saving to {self._directory} failed"):
            if self._staging_directory.exists():
                shutil.rmtree(self._staging_directory)
            self._checkpointer.save(staged_path, self._orbax_args.Composite(**items))
            if os.path.lexists(final_path):
                sys.exit(f"{final_path} was created during this run. Move it elsewhere, and run again to resume.")
            staged_path.rename(final_path)
            self._staging_directory.rmdir()
            self._delete_earlier_steps(metadata, steps_per_epoch=step // len(history))

    def _delete_earlier_steps(self, metadata: dict[str, Any], steps_per_epoch: int) -> None:
        """Deletes each earlier step whose name and metadata are exactly those that this run saved for its epoch."""
        for epoch in range(1, len(metadata["history"])):
            step_path = self._directory / f"step_{epoch * steps_per_epoch}"
            expected_metadata = metadata | {"history": metadata["history"][:epoch]}
            if step_path in self._retained_steps or not _has_metadata(step_path, expected_metadata):
                continue
            if not checkpoint_files.delete_unmodified_step(step_path):
                self._retained_steps.add(step_path)
                print(f"keeping {step_path}, which has a file or symlink that this run did not write", flush=True)

    def _find_latest_step(self, state: Any) -> Path | None:
        """Returns the latest step's directory, or None. Exits unless it matches the settings and `state`'s shapes."""
        steps = [entry for entry in self._directory.iterdir() if re.fullmatch(r"step_\d+", entry.name)]
        if not steps:
            self._check_directory_unused()
            return None
        latest_step = max(steps, key=lambda entry: int(entry.name.removeprefix("step_")))
        with _exit_on_error(f"{latest_step} {_UNREADABLE_MESSAGE}"):
            self._check_same_run(_read_metadata(latest_step), state)
        return latest_step

    def _restore_step[Tree](self, step_path: Path, initial_state: Tree) -> tuple[Tree, History]:
        restore_args = self._orbax_args.Composite(state=self._orbax_args.StandardRestore(jax.device_get(initial_state)))
        with _exit_on_error(f"{step_path} {_UNREADABLE_MESSAGE}"):
            state = self._checkpointer.restore(step_path, restore_args).state
            return jax.device_put(state), _read_metadata(step_path)["history"]

    def _check_directory_unused(self) -> None:
        """Exits if there is a subdirectory, which may be another program's checkpoint. Files such as logs may exist."""
        for entry in self._directory.iterdir():
            if entry.is_dir() and not re.match(r"\.|step_\d+\.orbax-checkpoint-tmp", entry.name):
                sys.exit(f"{self._directory} contains {entry.name}, but no step_N checkpoint. Use an empty directory.")
        if not os.access(self._directory, os.W_OK):
            sys.exit(f"{self._directory} cannot store checkpoints: it is read-only.")

    def _check_same_run(self, metadata: dict[str, Any], state: Any) -> None:
        if metadata["format"] != FORMAT_VERSION:
            sys.exit(f"{self._directory} has checkpoint format {metadata['format']}; expected {FORMAT_VERSION}.")
        saved, expected = metadata["settings"] | metadata["shapes"], self._settings | _get_shapes(state)
        for name in expected | saved:
            if saved.get(name) != expected.get(name):
                if name == "data" and (reason := self._explain_data_mismatch(saved["data"])):
                    sys.exit(f"{self._directory} cannot be resumed: {reason}")
                sys.exit(
                    f"{self._directory} belongs to another run: its {name} is {saved.get(name)}, but this run's is "
                    f"{expected.get(name)}. Repeat that run's options, or use another directory."
                )


def _read_metadata(step_path: Path) -> dict[str, Any]:
    return json.loads((step_path / checkpoint_files.METADATA_PATH).read_bytes())


def _has_metadata(step_path: Path, metadata: dict[str, Any]) -> bool:
    try:
        saved = _read_metadata(step_path)
    except (OSError, ValueError):
        return False
    # The JSON text is compared so that a NaN loss equals itself.
    return json.dumps(saved, sort_keys=True) == json.dumps(metadata, sort_keys=True)


def _get_shapes(state: Any) -> dict[str, list[int]]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(key_path, simple=True, separator="/"): list(leaf.shape) for key_path, leaf in leaves}


@contextlib.contextmanager
def _exit_on_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many types, including bare Exception
        cause = str(error).partition("\n")[0]
        sys.exit(f"{message}: {cause:.200}")
