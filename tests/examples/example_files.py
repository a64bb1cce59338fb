"""Small inputs for the examples' tests, and readers of what the examples write."""

import gzip
import json
import struct
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

DATA_DIRECTORY = Path(__file__).parent / "data"
TEXT_PATH = DATA_DIRECTORY / "rhyme.txt"
HINDI_TEXT_PATH = DATA_DIRECTORY / "hindi.txt"
TINY_LANGUAGE_MODEL_ARGS = ["--text", str(TEXT_PATH), "--hidden", "4", "--optimizer", "adagrad"]


def encode_idx(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx_files(directory, splits, separator="-", is_gzipped=False):
    """Writes `splits`, which maps "train" and "t10k" to (images, labels), as four IDX files in `directory`."""
    for name, arrays in splits.items():
        for content, array in zip(("images", "labels"), arrays, strict=True):
            file = directory / f"{name}-{content}{separator}idx{array.ndim}-ubyte{'.gz' * is_gzipped}"
            file.write_bytes(gzip.compress(encode_idx(array)) if is_gzipped else encode_idx(array))


def get_exit_message(function, *args):
    """Asserts that `function(*args)` exits with a one-line message, and returns the message."""
    with pytest.raises(SystemExit) as exit_info:
        function(*args)
    assert isinstance(exit_info.value.code, str)
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


def snapshot_directory(directory):
    return {entry: entry.read_bytes() if entry.is_file() else None for entry in directory.rglob("*")}


def read_checkpoint(directory):
    """Returns the state and the metadata of the only step in `directory`, read as docs/examples.md specifies."""
    (step,) = directory.glob("step_*")
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        return checkpointer.restore(step / "state"), json.loads((step / "run" / "metadata").read_text())


def assert_checkpoints_identical(directory, other_directory):
    (state, metadata), (other_state, other_metadata) = read_checkpoint(directory), read_checkpoint(other_directory)
    assert metadata == other_metadata
    assert jax.tree.map(np.ndarray.tobytes, state) == jax.tree.map(np.ndarray.tobytes, other_state)
