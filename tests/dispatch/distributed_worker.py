"""Trains a conv on two devices: both local or, given a coordinator address and a process index, one per process."""

import json
import sys

import jax
import numpy as np
from support.arrays import lower_to_text
from support.implementations import parse_conv_passes

import jaxlayers as jl


def run_train_step(w, x):
    return w - 0.1 * jax.grad(lambda w: (jl.lrn(jl.conv(x, w)) ** 2).mean())(w)


def main(address=None, process_index=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1 if address else 2)
    if address:
        jax.distributed.initialize(address, 2, int(process_index), coordinator_bind_address=address)
    mesh, rng = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,)), np.random.default_rng(0)

    def draw_sharded_array(shape, spec):
        array = rng.standard_normal(shape, np.float32)
        return jax.make_array_from_callback(shape, jax.NamedSharding(mesh, spec), array.__getitem__)

    def list_implementations():
        return sorted(set(parse_conv_passes(lower_to_text(run_train_step, w, x)).values()))

    w, x = draw_sharded_array((2, 2, 3), jax.P()), draw_sharded_array((4, 9, 2), jax.P("batch"))
    untuned = list_implementations()
    jl.autotune(run_train_step, w, x)
    for _ in range(3):
        w = jax.jit(run_train_step)(w, x)
    weights = w.addressable_data(0).ravel().tolist()
    print(json.dumps({"untuned": untuned, "tuned": list_implementations(), "weights": weights}))


if __name__ == "__main__":
    main(*sys.argv[1:])
