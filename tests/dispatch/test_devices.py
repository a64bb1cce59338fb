"""A model on meshes of CPU devices, and in a job of two processes."""

import json
import os
import re
import socket
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import oracles
from support.arrays import assert_close, draw_normals, jit_unoptimized
from support.implementations import CONV_IMPLEMENTATIONS, list_convs_supporting, parse_conv_passes

import jaxlayers as jl

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the meshes need CPU devices")

# The device counts along the batch and along the output features.
MESH_SHAPES = [(8, 1), (1, 4), (4, 2)]
SPECS = P("batch"), P(None, None, None, "features"), P("features")


def apply_convnet(library, x, w, b, **settings):
    y = library.max_pool(library.lrn(library.conv(library.lrn(x), w, b, padding=1, **settings), axis=1), 2)
    return library.concat(library.split(y, 2, axis=1)[::-1], axis=1)


def compute_value_and_grads(model, *args):
    return jax.value_and_grad(lambda *args: jnp.sin(model(*args)).sum(), range(len(args)))(*args)


def make_mesh(kind, shape):
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    return jax.make_mesh(shape, ("batch", "features"), types, devices=jax.devices()[: shape[0] * shape[1]])


def run_on_mesh(kind, shape, model, args, specs=SPECS, out_specs=None):
    """Returns the value and gradients of `model` on a mesh, and the compiled program's text."""
    mesh = make_mesh(kind, shape)
    if kind == "shard_map":
        model = jax.shard_map(
            model, mesh=mesh, in_specs=specs, out_specs=out_specs or P("batch", None, None, "features")
        )
    with jax.set_mesh(mesh):
        args = [jax.device_put(array, spec) for array, spec in zip(args, specs, strict=True)]
        program = jit_unoptimized(partial(compute_value_and_grads, model)).lower(*args).compile()
        return program(*args), program.as_text()


@cache
def run_oracle_on_one_device(model, *shapes):
    """Returns random arguments, and the value and gradients of `model(oracles, *args)` on one device."""
    args = draw_normals(*shapes)
    return args, jit_unoptimized(partial(compute_value_and_grads, partial(model, oracles)))(*args)


def count_gathers(text):
    return len(re.findall(r" (?:all-gather|all-to-all)(?:-start)?\(", text))


parametrize_mesh_kind = pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])


@parametrize_mesh_kind
@pytest.mark.parametrize("shape", MESH_SHAPES, ids=str)
def test_convnet_matches_one_device_without_gathers(kind, shape):
    args, expected = run_oracle_on_one_device(apply_convnet, (16, 8, 6, 3), (3, 3, 3, 8), (8,))
    actual, text = run_on_mesh(kind, shape, partial(apply_convnet, jl), args)
    assert_close(actual, expected, 1e-4)
    assert count_gathers(text) == 0


def test_count_gathers_detects_resharding():
    def replicate_array(x):
        return jax.sharding.reshard(x, P())

    assert count_gathers(run_on_mesh("explicit", (4, 1), replicate_array, draw_normals((8, 2)), [P("batch")])[1]) > 0


def apply_dense(library, x, w, b):
    return library.dense(x, w, b, activation="tanh")


def apply_dense_and_dropout(library, x, w, b):
    return library.dropout(jax.random.key(0), apply_dense(library, x, w, b), 0.3)


@parametrize_mesh_kind
@pytest.mark.parametrize("shape", MESH_SHAPES, ids=str)
def test_dense_matches_one_device(kind, shape):
    model = apply_dense if kind == "shard_map" else apply_dense_and_dropout
    specs = P("batch"), P(None, "features"), P("features")
    args, expected = run_oracle_on_one_device(model, (16, 5), (5, 8), (8,))
    assert_close(run_on_mesh(kind, shape, partial(model, jl), args, specs, P("batch", "features"))[0], expected, 1e-4)


def apply_grouped_conv(library, x, w, b, **settings):
    return library.conv(x, w, b, groups=2, stride=(2, 1), **settings)


@pytest.mark.parametrize(
    ("implementation", "kind"),
    [(name, "explicit") for name in CONV_IMPLEMENTATIONS]
    + [(name, "auto") for name in list_convs_supporting("automatic mesh")],
)
def test_no_implementation_gathers_sharded_batch(implementation, kind):
    args, expected = run_oracle_on_one_device(apply_grouped_conv, (8, 7, 6, 4), (3, 3, 2, 8), (8,))
    actual, text = run_on_mesh(kind, (4, 1), partial(apply_grouped_conv, jl, implementation=implementation), args)
    assert_close(actual, expected, 1e-4)
    assert set(parse_conv_passes(text).values()) == {implementation}
    assert not re.search("all-gather|all-to-all|collective-permute", text)


CHANNEL_SPEC = P(None, None, None, "features")
# The partition specs of x, w and b.
SHARDINGS = {
    "image": (P("batch", "features"), P(), P()),
    "input channels": (CHANNEL_SPEC, P(None, None, "features"), P()),
    "groups": (P("batch", None, None, "features"), CHANNEL_SPEC, P("features")),
    "weights on the batch mesh axis": (P("batch"), P(None, None, None, "batch"), P("batch")),
    "more shards than groups": (P(), P(None, None, None, ("batch", "features")), P()),
}


def apply_conv_and_pool(library, x, w, b):
    """Applies a conv whose window is wider than the image, so that some taps are cropped."""
    return library.max_pool(library.lrn(library.conv(x, w, b, groups=2, padding="SAME")), 3, stride=2, padding="SAME")


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_any_sharding_matches_one_device(sharding, kind):
    args, expected = run_oracle_on_one_device(apply_conv_and_pool, (4, 8, 2, 4), (3, 5, 2, 8), (8,))
    actual, _ = run_on_mesh(kind, (2, 2), partial(apply_conv_and_pool, jl), args, SHARDINGS[sharding])
    assert_close(actual, expected, 1e-4)


def test_half_precision_all_reduce_accumulates_in_float32():
    """If each device rounded its partial sum to bfloat16, 257 and -256 would cancel."""
    dy = jnp.zeros((2, 257, 1), jnp.bfloat16).at[0].set(1).at[1, 1:].set(-1)
    with jax.set_mesh(make_mesh("explicit", (2, 1))):
        x, dy = jax.device_put((jnp.ones_like(dy), dy), P("batch"))
        assert [grad.item() for grad in jl.conv_weight_grad(x, dy, 1)] == [1, 1]


# The kind of mesh, x's shape and sharding, and w's.
LARGE_CASES = {
    "features, explicit": ("explicit", (8, 28, 28, 256), P(), (3, 3, 256, 1024), CHANNEL_SPEC),
    "features, automatic": ("auto", (16, 28, 28, 1024), P(), (3, 3, 1024, 2048), CHANNEL_SPEC),
    "rows, explicit": ("explicit", (1, 1024, 1024, 32), P(None, "features"), (3, 3, 32, 32), P()),
    "rows, automatic": ("auto", (1, 1024, 1024, 32), P(None, "features"), (3, 3, 32, 32), P()),
    "batch, explicit": ("explicit", (256, 16, 16, 64), P("features"), (5, 5, 64, 64), P()),
    "batch, automatic": ("auto", (256, 16, 16, 64), P("features"), (5, 5, 64, 64), P()),
    "groups, explicit": ("explicit", (64, 56, 56, 64), CHANNEL_SPEC, (3, 3, 4, 64), CHANNEL_SPEC),
    "depthwise by features, automatic": ("auto", (64, 56, 56, 64), CHANNEL_SPEC, (3, 3, 1, 64), CHANNEL_SPEC),
    "groups by rows, automatic": ("auto", (4, 256, 256, 64), P(None, "features"), (3, 3, 4, 64), P()),
    "batch, partial shard_map": ("partial", (64, 56, 56, 64), P("batch"), (3, 3, 64, 64), CHANNEL_SPEC),
}


@pytest.mark.parametrize("case", LARGE_CASES)
def test_large_layer_has_no_gather_and_at_most_twice_lax_memory(case):
    kind, x_shape, x_spec, w_shape, w_spec = LARGE_CASES[case]

    def compile_gradients(library, kind):
        mesh = make_mesh(kind, (2, 2) if kind == "partial" else (1, 4))
        layer = partial(library.conv, padding="SAME", groups=x_shape[-1] // w_shape[-2])
        if kind == "partial":
            layer = jax.shard_map(
                layer, mesh=mesh, in_specs=(P(), w_spec), out_specs=CHANNEL_SPEC, axis_names={"features"}
            )
        x, w = (
            jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, spec))
            for shape, spec in [(x_shape, x_spec), (w_shape, w_spec)]
        )
        with jax.set_mesh(mesh):
            return jit_unoptimized(partial(compute_value_and_grads, layer)).lower(x, w).compile()

    # On an explicit mesh lax needs each result's sharding spelled out, and then compiles the same program.
    actual, expected = compile_gradients(jl, kind), compile_gradients(oracles, "auto" if kind == "explicit" else kind)
    assert count_gathers(actual.as_text()) == 0
    assert actual.memory_analysis().temp_size_in_bytes <= 2 * expected.memory_analysis().temp_size_in_bytes
    dw_shard, lax_dw_shard = (program.output_shardings[1][1].shard_shape(w_shape) for program in (actual, expected))
    assert dw_shard == lax_dw_shard


def apply_ensemble(library, x, w, b):
    return jax.vmap(lambda w, b: library.max_pool(library.lrn(library.conv(x, w, b)), 2))(w, b)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_ensemble_with_sharded_vmap_axis_and_batch(kind):
    args, expected = run_oracle_on_one_device(apply_ensemble, (4, 7, 3), (4, 2, 3, 5), (4, 5))
    specs = P("batch"), P("features"), P("features")
    actual, text = run_on_mesh(kind, (2, 2), partial(apply_ensemble, jl), args, specs)
    assert_close(actual, expected, 1e-4)
    lax_text = run_on_mesh(kind, (2, 2), partial(apply_ensemble, oracles), args, specs)[1] if kind == "auto" else ""
    assert count_gathers(text) <= count_gathers(lax_text)


@parametrize_mesh_kind
def test_vmap_of_conv_general_dilated_over_sharded_batch(kind):
    def apply_model(library, x, w):
        return jax.vmap(lambda x: library.conv_general_dilated(x[None], w, (1,), [(1, 1)], (2,))[0])(x)

    args = draw_normals((8, 3, 5), (4, 3, 2))
    actual, text = run_on_mesh(kind, (4, 1), partial(apply_model, jl), args, (P("batch"), P()), P("batch"))
    assert_close(actual, jit_unoptimized(partial(compute_value_and_grads, partial(apply_model, lax)))(*args), 1e-4)
    assert "all-gather" not in text


def test_two_processes_match_one_despite_different_autotune_caches(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def start_worker(cache_name, *args):
        environment = {"JAXLAYERS_CACHE_DIR": str(tmp_path / cache_name), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, Path(__file__).with_name("distributed_worker.py"), *args]
        return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)

    def read_result(process):
        return json.loads(process.communicate(timeout=240)[0].splitlines()[-1])

    single_process = read_result(start_worker("first"))
    for entry_path in (tmp_path / "first").iterdir():
        entry_path.write_text(json.dumps(json.loads(entry_path.read_text()) | {"choice": "direct"}))
    cache_contents = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    processes = [start_worker(cache_name, address, str(index)) for index, cache_name in enumerate(["first", "second"])]
    try:
        first, second = map(read_result, processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second
    assert first["untuned"] == single_process["untuned"] != ["direct"]
    assert first["weights"] == pytest.approx(single_process["weights"], abs=1e-5)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json")} == cache_contents != {}
