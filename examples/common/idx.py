"""Reads MNIST and Fashion-MNIST from their IDX files."""

import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import numpy as np

from common.training import Dataset

SUBSET_DIRECTORY = Path(__file__).parent.parent / "fashion-mnist-subset"
IMAGE_SIZE, CLASS_COUNT = 28, 10
_UINT8_MAGIC_PREFIX = b"\0\0\x08"


def load_datasets(directory: Path) -> tuple[Dataset, Dataset]:
    """Loads the training and test sets from `directory`. Images have shape (count, 28, 28, 1) and values in [-1, 3]."""
    if not directory.is_dir():
        sys.exit(f"{directory} is not a directory. Pass the directory that contains the four IDX files.")
    return _load_split(directory, "train"), _load_split(directory, "t10k")


def _load_split(directory: Path, split: str) -> Dataset:
    images_file = _find_file(directory, f"{split}-images", "idx3")
    labels_file = _find_file(directory, f"{split}-labels", "idx1")
    images, labels = _read_array(images_file, "images", rank=3), _read_array(labels_file, "labels", rank=1)
    if images.shape[1:] != (IMAGE_SIZE, IMAGE_SIZE):
        sys.exit(f"{images_file} has {images.shape[1]}x{images.shape[2]} images; expected {IMAGE_SIZE}x{IMAGE_SIZE}.")
    if len(images) != len(labels):
        sys.exit(f"{labels_file} has {len(labels)} labels, but {images_file} has {len(images)} images.")
    if labels.max() >= CLASS_COUNT:
        sys.exit(f"{labels_file} has the label {labels.max()}; expected 0 to {CLASS_COUNT - 1}.")
    # Constants give roughly zero mean and unit variance, so a trained model needs no dataset statistics.
    return Dataset(images[..., None] * np.float32(4 / 255) - 1, labels.astype(np.int32))


def _find_file(directory: Path, stem: str, kind: str) -> Path:
    candidates = [directory / f"{stem}{separator}{kind}-ubyte{suffix}" for separator in "-." for suffix in ("", ".gz")]
    for file in candidates:
        if file.is_file():
            return file
    sys.exit(f"{candidates[0]} is missing. It may also be named {candidates[2].name}, and either name may end in .gz.")


def _read_array(file: Path, content: str, rank: int) -> np.ndarray:
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        sys.exit(f"{file} is truncated or damaged: {error}.")
    except OSError as error:
        sys.exit(f"{file} cannot be read: {error.strerror}.")
    header = struct.Struct(f">4s{rank}I")
    if len(data) < header.size:
        sys.exit(f"{file} is truncated: it has only {len(data)} bytes.")
    magic, *shape = header.unpack_from(data)
    if magic != _UINT8_MAGIC_PREFIX + bytes([rank]):
        sys.exit(f"{file} is not an IDX file of {content}.")
    values = np.frombuffer(data, np.uint8, offset=header.size)
    if values.size != math.prod(shape):
        sys.exit(f"{file} is truncated or damaged: it has {values.size} values, but declares {math.prod(shape)}.")
    if not values.size:
        sys.exit(f"{file} has no {content}.")
    return values.reshape(shape)
