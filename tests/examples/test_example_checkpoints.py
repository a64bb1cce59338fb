import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import train_convnet
import train_language_model
from common import cli, training
from example_files import (
    DATA_DIRECTORY,
    HINDI_TEXT_PATH,
    TEXT_PATH,
    TINY_LANGUAGE_MODEL_ARGS,
    assert_checkpoints_identical,
    get_exit_message,
    read_checkpoint,
    snapshot_directory,
)

import jaxlayers as jl


def run_training(directory, epochs, *extra_args):
    """Trains the tiny language model with checkpoints in `directory`. Each of the `epochs` is one step."""
    train_language_model.main(
        [*TINY_LANGUAGE_MODEL_ARGS, "--checkpoint", str(directory), "--epochs", str(epochs), *extra_args]
    )


@pytest.fixture
def stored_checkpoint(tmp_path):
    """A format 1 checkpoint of two epochs of `run_training`."""
    return shutil.copytree(DATA_DIRECTORY / "checkpoint-format-1", tmp_path / "stored")


@pytest.fixture
def examples_copy(tmp_path, monkeypatch):
    """A copy of examples/, with PYTHONPATH set so that its scripts import this jaxlayers."""
    monkeypatch.setenv("PYTHONPATH", str(Path(jl.__file__).parent.parent))
    return shutil.copytree(Path(train_language_model.__file__).parent, tmp_path / "examples")


def test_running_process_locks_directory_and_resumes_bit_identically_after_kill(examples_copy, tmp_path):
    command = [sys.executable, examples_copy / "train_language_model.py", *TINY_LANGUAGE_MODEL_ARGS, "--epochs", "200"]
    killed_directory = tmp_path / "killed"
    with subprocess.Popen([*command, "--checkpoint", "killed"], cwd=tmp_path) as process:
        try:
            while not list(killed_directory.glob("step_*")):
                assert process.poll() is None
                time.sleep(0.01)
            while not list(killed_directory.glob(".unfinished-*")):
                assert process.poll() is None
                time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            assert "is in use by another run" in get_exit_message(run_training, killed_directory, 1)
        finally:
            process.kill()
    epochs = 2 + max(int(step.name.removeprefix("step_")) for step in killed_directory.glob("step_*"))
    run_training(killed_directory, epochs)
    run_training(tmp_path / "uninterrupted", epochs)
    assert_checkpoints_identical(killed_directory, tmp_path / "uninterrupted")


def list_entry_names(directory):
    return sorted(entry.name for entry in directory.iterdir() if entry.suffix != ".lock")


@pytest.mark.parametrize(
    ("saved_epochs", "operation"),
    [(0, "rename"), (2, "rename"), (2, "unlink")],
    ids=["during the first save", "during a later save", "while deleting an older step"],
)
def test_interrupted_save_is_cleaned_up(tmp_path, monkeypatch, saved_epochs, operation):
    if saved_epochs:
        run_training(tmp_path, saved_epochs)
    original = getattr(Path, operation)

    def raise_interrupt(path, *args):
        if path.name == "_METADATA" or path.name == f"step_{saved_epochs + 1}":
            raise KeyboardInterrupt
        return original(path, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, operation, raise_interrupt)
        run_training(tmp_path, saved_epochs + 1)
    assert len(list_entry_names(tmp_path)) == (2 if saved_epochs else 1)
    run_training(tmp_path, 4)
    assert list_entry_names(tmp_path) == ["step_4"]


def assert_training_preserves(directory, preserved_directory):
    before = snapshot_directory(preserved_directory)
    assert before
    run_training(directory, 4)
    assert snapshot_directory(preserved_directory) == before
    assert (directory / "step_4").is_dir()
    assert not (directory / "step_3").exists()


@pytest.mark.parametrize(
    "foreign_path",
    [
        "step_1/notes.txt",
        "step_1/run/metadata",
        "step_01/notes.txt",
        "step_2/notes.txt",
        "step_2/state/d/notes.txt",
        "step_3.orbax-checkpoint-tmp/notes.txt",
    ],
)
def test_directory_with_foreign_file_is_preserved(stored_checkpoint, foreign_path):
    (stored_checkpoint / foreign_path).parent.mkdir(parents=True, exist_ok=True)
    (stored_checkpoint / foreign_path).write_text("foreign content")
    assert_training_preserves(stored_checkpoint, stored_checkpoint / Path(foreign_path).parts[0])


def test_earlier_step_of_another_seed_is_preserved(stored_checkpoint, tmp_path):
    run_training(tmp_path / "other", 1, "--seed", "1")
    assert_training_preserves(stored_checkpoint, (tmp_path / "other" / "step_1").rename(stored_checkpoint / "step_1"))


def test_renumbered_copy_of_step_is_preserved(stored_checkpoint):
    assert_training_preserves(
        stored_checkpoint, shutil.copytree(stored_checkpoint / "step_2", stored_checkpoint / "step_1")
    )


@pytest.mark.parametrize("link", ["step_2", "step_2/state"])
def test_symlink_and_its_target_are_preserved(stored_checkpoint, tmp_path, capsys, link):
    archive = (stored_checkpoint / link).rename(tmp_path / "archive")
    (stored_checkpoint / link).symlink_to(archive)
    assert_training_preserves(stored_checkpoint, archive)
    assert (stored_checkpoint / link).is_symlink()
    assert capsys.readouterr().out.count(f"keeping {stored_checkpoint / 'step_2'}") == 1


def patch_first_evaluation(monkeypatch, action):
    evaluate_model = training.evaluate_model

    def run_action_then_evaluate(*args):
        monkeypatch.setattr(training, "evaluate_model", evaluate_model)
        action()
        return evaluate_model(*args)

    monkeypatch.setattr(training, "evaluate_model", run_action_then_evaluate)


def test_concurrent_run_is_rejected_before_first_save(tmp_path, monkeypatch):
    messages = []
    patch_first_evaluation(
        monkeypatch, lambda: messages.append(get_exit_message(run_training, tmp_path, 3, "--seed", "1"))
    )
    run_training(tmp_path, 2)
    assert f"{tmp_path} is in use by another run" in messages[0]
    assert read_checkpoint(tmp_path)[1]["settings"]["seed"] == 0


def test_directory_with_next_step_name_is_not_overwritten(stored_checkpoint, monkeypatch):
    patch_first_evaluation(monkeypatch, (stored_checkpoint / "step_3").mkdir)
    before = snapshot_directory(stored_checkpoint / "step_2")
    assert "step_3 was created" in get_exit_message(run_training, stored_checkpoint, 3)
    assert (snapshot_directory(stored_checkpoint / "step_2"), snapshot_directory(stored_checkpoint / "step_3")) == (
        before,
        {},
    )


def test_run_with_nan_loss_deletes_earlier_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "evaluate_model", lambda model, params, data: (np.array([np.nan]), data.labels))
    run_training(tmp_path, 2)
    assert list_entry_names(tmp_path) == ["step_2"]


def test_stored_checkpoint_resumes(stored_checkpoint, capsys):
    before, metadata = read_checkpoint(stored_checkpoint)
    assert metadata["settings"].items() >= {"activation": "tanh", "bias": True, "dropout rate": 0.2}.items()
    run_training(stored_checkpoint, 3)
    assert "resuming after epoch 2\nepoch 3:" in capsys.readouterr().out
    after, resumed_metadata = read_checkpoint(stored_checkpoint)
    assert (after["step"], resumed_metadata["history"][:2]) == (3, metadata["history"])
    np.testing.assert_array_equal(after["key"], before["key"])
    old, new = (state["optimizer"][2]["sum_of_squares"]["dense3"]["b"] for state in (before, after))
    assert (new > old).all()
    assert 0 < np.abs(after["params"]["dense3"]["b"] - before["params"]["dense3"]["b"]).max() < 0.01


def test_finished_run_prints_result_without_writing(stored_checkpoint, capsys):
    before, (_, metadata) = snapshot_directory(stored_checkpoint / "step_2"), read_checkpoint(stored_checkpoint)
    run_training(stored_checkpoint, 2)
    assert capsys.readouterr().out.endswith(f"test perplexity: {np.exp(metadata['history'][-1]['test loss']):.1f}\n")
    assert (list_entry_names(stored_checkpoint), snapshot_directory(stored_checkpoint / "step_2")) == (
        ["step_2"],
        before,
    )


def assert_rejected_without_changes(directory, function, *args):
    before = snapshot_directory(directory)
    message = get_exit_message(function, *args)
    assert snapshot_directory(directory) == before
    assert str(directory) in message
    return message


def test_model_mismatch_is_rejected(stored_checkpoint):
    message = assert_rejected_without_changes(
        stored_checkpoint, train_convnet.main, ["--checkpoint", str(stored_checkpoint)]
    )
    assert "its model is language model, but this run's is convnet" in message


@pytest.mark.parametrize(("option", "value"), [("hidden", "6"), ("optimizer", "scaled_sgd"), ("seed", "1")])
def test_option_mismatch_is_rejected(stored_checkpoint, option, value):
    assert f"its {option}" in assert_rejected_without_changes(
        stored_checkpoint, run_training, stored_checkpoint, 3, f"--{option}", value
    )


def test_data_mismatch_is_rejected(stored_checkpoint, tmp_path):
    longer_text = tmp_path / "longer.txt"
    longer_text.write_bytes(TEXT_PATH.read_bytes() + b"the")
    assert "its data" in assert_rejected_without_changes(
        stored_checkpoint, run_training, stored_checkpoint, 3, "--text", str(longer_text)
    )


def test_legacy_tokenization_is_rejected_with_tokenizer_message(tmp_path):
    stored_checkpoint = shutil.copytree(DATA_DIRECTORY / "checkpoint-format-1-hindi", tmp_path / "stored")
    assert "splits into words differently" in assert_rejected_without_changes(
        stored_checkpoint, run_training, stored_checkpoint, 3, "--text", str(HINDI_TEXT_PATH)
    )


def test_different_text_is_rejected_with_generic_message(stored_checkpoint):
    assert "its data" in assert_rejected_without_changes(
        stored_checkpoint, run_training, stored_checkpoint, 3, "--text", str(HINDI_TEXT_PATH)
    )


def test_default_text_mismatch_resumes_after_copying_pydoc_data(stored_checkpoint, examples_copy):
    _, _, *options = *TINY_LANGUAGE_MODEL_ARGS, "--checkpoint", str(stored_checkpoint), "--epochs", "3"
    assert "pydoc_data directory beside this script" in assert_rejected_without_changes(
        stored_checkpoint, train_language_model.main, options
    )
    (examples_copy / "pydoc_data").mkdir()
    (examples_copy / "pydoc_data/__init__.py").touch()
    topics = {"one paragraph": " ".join(TEXT_PATH.read_text("utf-8").split())}
    (examples_copy / "pydoc_data/topics.py").write_text(f"topics = {topics!a}")
    command = [sys.executable, examples_copy / "train_language_model.py", *options]
    assert "resuming after epoch 2" in subprocess.check_output(command, text=True)


def test_new_run_on_text_with_combining_marks_resumes(tmp_path, capsys):
    for epochs in (1, 2):
        run_training(tmp_path, epochs, "--text", str(HINDI_TEXT_PATH))
    assert "resuming after epoch 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mutate_metadata", "expected_message"),
    [
        (lambda metadata: metadata.update(format=2), "format 2"),
        (lambda metadata: metadata["shapes"].update({"params/dense1/w": [9, 4]}), "its params/dense1/w is [9, 4]"),
        (lambda metadata: metadata.clear(), "damaged"),
    ],
)
def test_format_or_shape_mismatch_is_rejected(stored_checkpoint, mutate_metadata, expected_message):
    metadata_path = stored_checkpoint / "step_2" / "run" / "metadata"
    metadata = json.loads(metadata_path.read_text())
    mutate_metadata(metadata)
    metadata_path.write_text(json.dumps(metadata))
    assert expected_message in assert_rejected_without_changes(stored_checkpoint, run_training, stored_checkpoint, 3)


def test_missing_arrays_are_reported(stored_checkpoint):
    shutil.rmtree(stored_checkpoint / "step_2" / "state")
    assert "is damaged" in assert_rejected_without_changes(
        stored_checkpoint / "step_2", run_training, stored_checkpoint, 3
    )


def test_foreign_directory_or_regular_file_is_rejected(tmp_path):
    (tmp_path / "100").mkdir()
    (tmp_path / "100" / "weights").write_text("foreign content")
    assert "contains 100" in assert_rejected_without_changes(tmp_path, run_training, tmp_path, 1)
    assert "cannot store checkpoints" in assert_rejected_without_changes(
        tmp_path, run_training, tmp_path / "100" / "weights", 1
    )


def test_only_new_run_is_autotuned(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path / "tuning"))

    def compute_logits(params, x, key=None):
        return jl.conv(x, **params).sum(1)

    model = training.Model(lambda key: jl.init_conv(key, 2, 3, (1,)), compute_logits, jl.adagrad(0.1), 4, {})
    data = training.Dataset(np.ones((4, 5, 2), np.float32), np.zeros(4, np.int32))

    def capture_output(epochs):
        arguments = ["--autotune", "--checkpoint", str(tmp_path / "run")]
        training.fit_model(
            model, data, data, cli.create_training_parser(None, epochs).parse_args(arguments), unit="rows"
        )
        return capsys.readouterr().out

    assert "im2col" in capture_output(epochs=1).partition("epoch 1:")[0]
    assert "im2col" not in capture_output(epochs=2)
