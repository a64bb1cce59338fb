"""`autotune` and its cache, on real layers. A test that needs a specific choice writes it into the cache entry."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from support import oracles
from support.arrays import assert_close, draw_normals
from support.implementations import parse_conv_passes

import jaxlayers as jl

X, W = draw_normals((2, 9, 3), (3, 3, 4))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def tuned_entry(tmp_path_factory):
    """The file name and the content of the cache entry that tuning one pass writes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXLAYERS_CACHE_DIR", str(directory := tmp_path_factory.mktemp("tuned")))
        jl.autotune(jl.conv, X, W)
    (file,) = directory.iterdir()
    return file.name, json.loads(file.read_text())


@pytest.fixture
def entry_writer(cache_directory, tuned_entry):
    """A function that writes `tuned_entry` to the cache, with the given fields replaced."""
    name, entry = tuned_entry
    assert entry["rule"] != "im2col"
    cache_directory.mkdir()

    def write_entry(**changes):
        (cache_directory / name).write_text(json.dumps(entry | changes))
        return cache_directory / name

    return write_entry


def get_forward_implementation(function=None):
    text = (function or jax.jit(lambda x, w: jl.conv(x, w))).lower(X, W).as_text(debug_info=True)
    return parse_conv_passes(text)["forward"]


def test_autotune_finds_every_pass_and_prints_table():
    def compute_loss(params, x, name):
        named_output = jl.conv(x, params[name], stride=2, implementation="xla")
        return jl.max_pool(jl.lrn(jl.conv(x, params[name])), 2).sum() + named_output.sum()

    report = jl.autotune(jax.value_and_grad(compute_loss), {"w": W}, jax.ShapeDtypeStruct(X.shape, X.dtype), name="w")
    assert sorted(f"{row.layer.split()[0]} {row.step}" for row in report.rows) == [
        "conv forward",
        "conv weight_grad",
        "lrn backward",
        "lrn forward",
        "max_pool backward",
        "max_pool forward",
    ]
    assert all(row.seconds[row.choice] > 0 and row.gain >= 1 and not row.dropped for row in report.rows)
    assert not {"winograd", "fft"} & {name for row in report.rows for name in row.seconds}
    header, _, *lines = str(report).splitlines()
    assert re.match(r"layer +pass +xla, ms .*rule +choice +gain", header)
    assert len(lines) == 6
    assert "Nothing to tune" in str(jl.autotune(jnp.sin, X))


def test_choice_applies_to_jitted_functions_and_new_processes(entry_writer):
    jitted = jax.jit(lambda x, w: jl.conv(x, w))
    assert get_forward_implementation(jitted) != "im2col"
    entry_writer(choice="im2col")
    (row,) = jl.autotune(jl.conv, X, W).rows
    assert row.choice == get_forward_implementation(jitted) == "im2col"
    code = "import test_autotune; print(test_autotune.get_forward_implementation())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "im2col\n"


def test_second_call_times_only_uncached_passes(entry_writer, tuned_entry, cache_directory):
    seconds = dict.fromkeys(tuned_entry[1]["seconds"], 123.0)
    entry_writer(seconds=seconds)
    report = jl.autotune(lambda x, w: jl.lrn(jl.conv(x, w)), X, W)
    assert report.rows[0].seconds == seconds
    assert report.rows[1].seconds["xla"] < 1
    assert f"1 of 2 passes were timed earlier. To time them again, delete {cache_directory}." in str(report)


def test_entry_missing_a_candidate_is_retimed(entry_writer, tuned_entry):
    entry_writer(seconds={"xla": 123.0}, choice="xla")
    (row,) = jl.autotune(jl.conv, X, W).rows
    assert row.seconds.keys() == tuned_entry[1]["seconds"].keys()


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\0", b"im2col\n", b"[]", b'{"choice": "im2col"}'], ids=str)
def test_corrupt_entry_falls_back_to_heuristic(content, entry_writer, tuned_entry):
    entry_writer().write_bytes(content)
    assert get_forward_implementation() == tuned_entry[1]["rule"]


@pytest.mark.parametrize("choice", ["unknown", "winograd", "pallas_tpu", ["im2col"]], ids=str)
def test_ineligible_cached_choice_falls_back_to_heuristic(choice, entry_writer, tuned_entry):
    entry_writer(choice=choice)
    assert get_forward_implementation() == tuned_entry[1]["rule"]


def test_cache_key_includes_version_layout_and_precision(entry_writer, monkeypatch):
    entry_writer(choice="im2col")
    assert get_forward_implementation() == "im2col"
    assert get_forward_implementation(jax.jit(lambda x, w: jl.conv(x.mT, w.T, layout="channels_first"))) != "im2col"
    assert get_forward_implementation(jax.jit(lambda x, w: jl.conv(x, w, precision="highest"))) != "im2col"
    monkeypatch.setattr(jax, "__version__", "99.0")
    assert get_forward_implementation() != "im2col"


def test_unwritable_cache_keeps_results_in_memory(cache_directory):
    cache_directory.write_text("a file at the path of the cache directory")
    first = jl.autotune(jl.conv, X, W)
    assert "Not stored" in str(first)
    assert jl.autotune(jl.conv, X, W).rows == first.rows
    assert get_forward_implementation() == first.rows[0].choice
    assert_close(jl.conv(X, W), oracles.conv(X, W))


def test_concurrent_autotune_calls_store_every_entry(cache_directory):
    inputs = [jnp.ones(size) for size in (3, 4, 3, 4, 3, 4)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        reports = list(pool.map(lambda x: jl.autotune(lambda x: jl.lrn(x), x), inputs))
    assert not any("Not stored" in str(report) for report in reports)
    layers = [json.loads(file.read_text())["layer"] for file in cache_directory.iterdir()]
    assert sorted(layer.split()[1] for layer in layers) == ["x(3,)", "x(4,)"]
