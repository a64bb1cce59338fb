import math
import re

import alexnet
import jax
import pytest
import speed_up_flax
import train_partitioned
from common import idx
from support.acceleration import parse_kernel_passes, requires_cpu

import jaxlayers as jl
from benchmarks.harness import networks


def test_benchmark_alexnet_matches_example():
    network = networks.NETWORKS["alexnet"]
    arrays = (
        jax.eval_shape(alexnet.init_params, jax.random.key(0)),
        jax.ShapeDtypeStruct(network.input_shape, "float32"),
    )
    trace_benchmark = jax.make_jaxpr(lambda params, images: networks.compute_logits(network, jl, params, images))
    assert str(trace_benchmark(*arrays)) == str(jax.make_jaxpr(alexnet.compute_logits)(*arrays))


def test_alexnet_parameter_count_matches_paper():
    params = jax.eval_shape(alexnet.init_params, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 60_965_224


def test_alexnet_trains(capsys):
    alexnet.main(["--steps", "2", "--batch-size", "1"])
    output = capsys.readouterr()
    first_loss, last_loss = map(float, re.findall(r"\d+\.\d+", output.out))
    assert first_loss == pytest.approx(math.log(1000), abs=0.5)
    assert last_loss < first_loss - 0.1
    assert "training: 100%" in output.err


@requires_cpu
def test_accelerated_flax_model_matches_gradient_and_uses_generated_kernels(capsys, caplog):
    caplog.set_level("DEBUG", "jaxlayers")
    try:
        speed_up_flax.main(["--batch-size", "2", "--repeats", "1"])
    finally:
        jl.accelerate(False)
    reported_values = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(reported_values) == ["before", "after", "relative difference of the gradients", "speed-up"]
    assert float(reported_values["relative difference of the gradients"]) < 1e-4
    assert all(parse_kernel_passes([line]) for line in caplog.messages)
    assert {"conv weight_grad", "conv transposed forward", "max_pool backward"} <= parse_kernel_passes(caplog.messages)


def test_partitions_reach_same_loss_and_print_shard_shapes(capsys):
    train_partitioned.main(["--steps", "10"])
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"final loss, .*: (.*)", output)]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-3)
    assert losses[0] < 1.5
    for row in ("data", "grad"):
        shapes = re.findall(rf"{row}/\d +(\(.*\))", output)
        assert shapes == ["(128, 128)", "(64, 128)", "(64, 128)", "(128, 64)", "(128, 64)"]


def test_each_shard_runs_on_its_own_device(monkeypatch):
    devices, dense = [], train_partitioned.jl.dense

    def record_dense_device(*args, **kwargs):
        y = dense(*args, **kwargs)
        devices.append(y.device)
        return y

    monkeypatch.setattr(train_partitioned.jl, "dense", record_dense_device)
    images = idx.load_datasets(idx.SUBSET_DIRECTORY)[1].inputs[:128]
    train_partitioned.compute_hidden_shards(
        train_partitioned.partition_by_feature, 2, train_partitioned.init_params(jax.random.key(0)), images
    )
    assert devices == jax.devices()[:2]
