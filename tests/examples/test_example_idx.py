import gzip

import numpy as np
import pytest
from common import idx
from example_files import encode_idx, get_exit_message, write_idx_files

RNG = np.random.default_rng(0)
SPLITS = {
    name: (RNG.integers(256, size=(count, 28, 28)), np.arange(count)) for name, count in [("train", 5), ("t10k", 3)]
}
IMAGES_FILE, LABELS_FILE = "train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
VALID_IMAGE_BYTES = encode_idx(SPLITS["train"][0])


@pytest.mark.parametrize("separator", "-.")
@pytest.mark.parametrize("is_gzipped", [False, True])
def test_loads_each_file_name_variant(tmp_path, separator, is_gzipped):
    write_idx_files(tmp_path, SPLITS, separator, is_gzipped)
    for loaded, (images, labels) in zip(idx.load_datasets(tmp_path), SPLITS.values(), strict=True):
        assert loaded.inputs.dtype == np.float32
        np.testing.assert_allclose(loaded.inputs, images[..., None] / 255 * 4 - 1, atol=1e-6)
        np.testing.assert_array_equal(loaded.labels, labels)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        (IMAGES_FILE, None, "missing"),
        (IMAGES_FILE, b"", "truncated"),
        (IMAGES_FILE, VALID_IMAGE_BYTES[:-1], "truncated"),
        (IMAGES_FILE, VALID_IMAGE_BYTES + b"\0", "damaged"),
        (IMAGES_FILE, gzip.compress(VALID_IMAGE_BYTES)[:-20], "truncated"),
        (IMAGES_FILE, b"<html>404 Not Found</html>", "not an IDX file of images"),
        (IMAGES_FILE, encode_idx(np.zeros((5, 32, 32))), "32x32"),
        (IMAGES_FILE, encode_idx(np.zeros((0, 28, 28))), "no images"),
        (LABELS_FILE, VALID_IMAGE_BYTES, "not an IDX file of labels"),
        (LABELS_FILE, encode_idx(np.arange(4)), "4 labels"),
        (LABELS_FILE, encode_idx(np.array([0, 1, 26])), "label 26"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_invalid_file(tmp_path, name, content, expected_message):
    write_idx_files(tmp_path, SPLITS)
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = get_exit_message(idx.load_datasets, tmp_path)
    assert message.startswith(str(tmp_path / name))
    assert expected_message in message.replace(str(tmp_path), "")


def test_error_names_missing_directory(tmp_path):
    assert f"{tmp_path / 'absent'} is not a directory" in get_exit_message(idx.load_datasets, tmp_path / "absent")


def test_subset_is_small_and_includes_license():
    assert sum(file.stat().st_size for file in idx.SUBSET_DIRECTORY.iterdir()) <= 5_000_000
    assert "Zalando" in (idx.SUBSET_DIRECTORY / "LICENSE").read_text()
