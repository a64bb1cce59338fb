import re
import shlex
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import train_convnet
from common import cli, idx
from example_files import assert_checkpoints_identical, get_exit_message, read_checkpoint, write_idx_files

TEST_IMAGE_COUNT = 131  # one full batch and one partial batch


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory, splits = tmp_path_factory.mktemp("images"), {}
    for name, count, dataset in zip(
        ("train", "t10k"), (400, TEST_IMAGE_COUNT), idx.load_datasets(idx.SUBSET_DIRECTORY), strict=True
    ):
        splits[name] = np.rint((dataset.inputs[:count, :, :, 0] + 1) * 255 / 4), dataset.labels[:count]
    write_idx_files(data_directory, splits)
    return data_directory


def test_learns_scores_every_image_and_resumes(data_directory, tmp_path, capsys):
    def run_training(checkpoint, epochs, *extra_args):
        train_convnet.main(
            ["--data", str(data_directory), "--checkpoint", str(tmp_path / checkpoint), "--epochs", epochs, *extra_args]
        )
        return capsys.readouterr()

    output = run_training("uninterrupted", "2", "--plot", str(tmp_path / "results.png"))
    assert "images/s" in output.err
    accuracy = float(re.fullmatch(r"test accuracy: (0\.\d{4})", output.out.splitlines()[-1])[1])
    assert accuracy > 0.35
    assert matplotlib.image.imread(tmp_path / "results.png").std() > 0.1

    state, _ = read_checkpoint(tmp_path / "uninterrupted")
    images, labels = idx.load_datasets(data_directory)[1]
    is_correct = np.argmax(train_convnet.compute_logits(state["params"], images), axis=-1) == labels
    assert accuracy == pytest.approx(int(is_correct.sum()) / TEST_IMAGE_COUNT, abs=1e-4)

    run_training("resumed", "1")
    assert run_training("resumed", "2").out.splitlines() == ["resuming after epoch 1", *output.out.splitlines()[1:]]
    assert_checkpoints_identical(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("option", "value", "expected_message"),
    [
        ("--epochs", "0", "from 1"),
        ("--epochs", "1.5", "integer"),
        ("--seed", "-1", "from 0"),
        ("--checkpoint", "", "empty"),
        ("--plot", "curves.txt", ".png"),
        ("--plot", "no/such/directory/curves.png", "does not exist"),
    ],
)
def test_invalid_option_prints_one_line_error(option, value, expected_message, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_convnet.main([option, value])
    (line,) = capsys.readouterr().err.splitlines()
    assert option in line
    assert expected_message in line


@pytest.mark.parametrize(
    ("option", "module"), [("--plot", "matplotlib"), ("--checkpoint", "orbax"), ("--checkpoint", "filelock")]
)
def test_missing_extra_prints_pip_command_before_training(option, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    message, command = get_exit_message(train_convnet.main, [option, str(tmp_path / "results.png")]).split(" Run: ")
    assert message.startswith(f"{option} needs {module}")
    repository_root = Path(__file__).resolve().parents[2]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", f"{repository_root}[examples]"]


def test_install_hint_outside_repository_refers_to_clone(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "__file__", str(tmp_path / "examples" / "common" / "cli.py"))
    message = get_exit_message(cli.require_module, "a_missing_module", "--plot")
    assert "In your clone of jaxlayers" in message
    assert message.endswith("-m pip install '.[examples]'")
