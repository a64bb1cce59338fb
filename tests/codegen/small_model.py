"""A model whose layers "auto" dispatches to generated kernels.

As a script, it runs on one core with JAX's persistent cache in the given directory, and prints as JSON its output and
whether the cache was hit.
"""

import json
import os
import sys

import jax
import numpy as np
from support.arrays import draw_normals
from support.cpu_configs import override_cpu_config

import jaxlayers as jl

SHAPES = (4, 40, 30, 8), (3, 3, 8, 8)
MANY_THREADS = (8, 64)  # lanes and threads


def apply_model(x, w, library=jl):
    return library.max_pool(library.lrn(library.conv(x, w, padding=1)), 2)


def main(cache_directory):
    if sys.platform == "linux":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    arguments, events = draw_normals(*SHAPES), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with override_cpu_config(MANY_THREADS):
        y = np.asarray(jax.jit(apply_model)(*arguments))
    print(json.dumps({"was_cached": "/jax/compilation_cache/cache_hits" in events, "y": y.tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
