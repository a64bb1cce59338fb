"""Framework models that do not import jaxlayers, with and without `accelerate`, and `python -m jaxlayers`."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.scipy import signal
from support.acceleration import assert_same_when_accelerated, draw_numpy_normals, parse_kernel_passes, requires_cpu
from support.arrays import make_value_and_grads
from support.paths import REPOSITORY_ROOT, TESTS_DIRECTORY

import jaxlayers as jl

pytestmark = requires_cpu

KERAS_SCRIPT = Path(__file__).with_name("keras_script.py")
# The passes of a first-layer conv, a max pool and a transposed conv.
PASSES = {"conv forward", "conv weight_grad", "conv transposed forward", "conv transposed input_grad"}
PASSES |= {"max_pool forward", "max_pool backward"}


def assert_same_gradients(apply_model, abstract_params, x):
    """Compares values and gradients for random parameters, and returns the passes that ran on kernels."""
    leaves, tree = jax.tree.flatten(abstract_params)
    params = jax.tree.unflatten(tree, draw_numpy_normals(*(leaf.shape for leaf in leaves)))
    function = make_value_and_grads(lambda params: apply_model(params, x))
    return parse_kernel_passes(assert_same_when_accelerated(function, params))


def test_flax_linen_model_runs_on_kernels():
    def apply_pools(x):
        return nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (3, 3), padding="SAME", count_include_pad=False)

    model = nn.Sequential([nn.Conv(16, (3, 3), padding="VALID"), apply_pools, nn.ConvTranspose(4, (2, 2), (2, 2))])
    (x,) = draw_numpy_normals((2, 8, 18, 18, 4))  # with two batch axes
    passes = assert_same_gradients(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert passes == PASSES | {"sum_pool forward", "sum_pool backward"}


def test_flax_nnx_model_runs_on_kernels():
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import on this JAX: {error}")

    def build_model():
        rngs = nnx.Rngs(0)
        first, last = nnx.Conv(4, 8, (3, 3), padding="VALID", rngs=rngs), nnx.ConvTranspose(8, 4, (2, 2), 2, rngs=rngs)
        return nnx.Sequential(first, lambda x: nnx.max_pool(x, (2, 2), (2, 2)), last)

    graph, state = nnx.split(nnx.eval_shape(build_model))
    (x,) = draw_numpy_normals((16, 18, 18, 4))
    assert assert_same_gradients(lambda state, x: nnx.merge(graph, state)(x), state, x) == PASSES


def test_equinox_model_runs_on_kernels():
    def build_model(key):
        return eqx.nn.Conv2d(4, 8, 3, key=key), eqx.nn.ConvTranspose2d(8, 4, 2, stride=2, key=key)

    def apply_model(layers, x):
        first, last = layers
        return jax.vmap(lambda image: last(eqx.nn.MaxPool2d(2, 2)(first(image))))(x)

    (x,) = draw_numpy_normals((16, 4, 18, 18))
    assert assert_same_gradients(apply_model, jax.eval_shape(build_model, jax.random.key(0)), x) == PASSES


def test_scipy_signal_runs_on_kernels():
    def filter_image(image, taps):
        return signal.convolve2d(image, taps, "same"), signal.correlate(image.ravel(), taps.ravel(), method="direct")

    log_lines = assert_same_when_accelerated(filter_image, *draw_numpy_normals((80, 70), (6, 5)))
    assert [parse_kernel_passes([line]) for line in log_lines] == [{"conv forward"}] * 2


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Keras needs h5py, which has no build for Python 3.15")
def test_keras_script_trains_under_launcher(tmp_path):
    environment = {**os.environ, "KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [REPOSITORY_ROOT, TESTS_DIRECTORY]))
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # as in `jit_unoptimized`
    command = [sys.executable, "-m", "jaxlayers", "-v", KERAS_SCRIPT, "-v", "--", "two words"]
    process = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    output = json.loads(process.stdout)
    assert output["arguments"] == ["-v", "--", "two words"]
    actual, expected = output["losses"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert actual[-1] < 0.9 * actual[0]
    assert parse_kernel_passes(line.removeprefix("jaxlayers: ") for line in process.stderr.splitlines()) == PASSES


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-m", "exits", "7"], 7, ""),
        (["missing.py"], 2, "there is no script missing.py"),
        (["-m", "missing"], 2, "there is no module missing"),
        ([], 2, "name a script"),
    ],
)
def test_launcher_exit_status_and_message(arguments, status, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "exits.py").write_text("import sys\nif __name__ == '__main__':\n    sys.exit(int(sys.argv[1]))\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jaxlayers", *arguments])
    try:
        with pytest.raises(SystemExit, match=f"^{status}$"):
            runpy.run_path(REPOSITORY_ROOT / "jaxlayers" / "__main__.py", run_name="__main__")
    finally:
        jl.accelerate(False)
    assert message in capsys.readouterr().err
