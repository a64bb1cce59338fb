"""Runs, lowers and inspects the Pallas kernels without an accelerator. It depends on JAX's private APIs."""

import collections
import contextlib
import importlib
import math
import os
import threading
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from support.arrays import jit_unoptimized

IMPLEMENTATIONS = ["pallas_gpu", "pallas_tpu"]
# KERNEL_SWEEP=n adds n random cases to the value tests, and lowers and compiles every full-size layer.
SWEEP_SIZE = int(os.environ.get("KERNEL_SWEEP", 0))


def is_on_hardware(implementation):
    return implementation == f"pallas_{jax.default_backend()}"


def load_gpu_kernel(family):
    return importlib.import_module("pallas_kernels.gpu." + ("lrn" if family == "lrn" else f"weight_grad.{family}"))


def override_gpu_blocks(family, blocks):
    """Returns a context in which the GPU kernel of `family` defaults to `BLOCKS[blocks]`, unless `blocks` is None."""
    block_sizes = load_gpu_kernel(family).BLOCKS
    return mock.patch.dict(block_sizes, {next(iter(block_sizes)): block_sizes[blocks]} if blocks else {})


@contextlib.contextmanager
def _emulate_async_wgmma():
    """Makes the race detector treat a wgmma's reads as pending until a wait retires it. By default it ignores them."""
    from jax._src.pallas.mosaic_gpu import primitives
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

    original_wgmma, original_deref = gpu_callbacks.wgmma, gpu_callbacks.wgmma_accumulator_deref
    original_interpret = jaxpr_interpret.JaxprInterpreter.interpret
    pending_reads = collections.defaultdict(list)

    @gpu_callbacks.fail_on_exception
    def issue_wgmma(**call):
        reads = []
        for operand in "ab":
            key = gpu_callbacks.HostAllocationKey.from_array(call[f"{operand}_allocation_key_as_array"])
            indices = [transform for transform in call[f"{operand}_transforms"] if hasattr(transform, "indices")]
            reads.append((key, gpu_callbacks._get_shared_memory().access(key, jax.tree.map(int, indices))))
        pending_reads[call["thread"]].append(reads)
        return original_wgmma(**call)

    @gpu_callbacks.fail_on_exception
    def retire_wgmmas(*, token, thread, n, **_):
        memory = gpu_callbacks._get_shared_memory()
        while len(pending_reads[thread]) > n:
            for key, access in pending_reads[thread].pop(0):
                gpu_callbacks.get_races().check_read(thread, memory.incr_clock(thread).generic_clock, key, access)
        memory.commit_smem(thread)
        return token

    def read_accumulator(**call):
        retire_wgmmas(**call, n=call["wait_n"])
        return original_deref(**call)

    def replace_wgmma_wait(equation):
        """Replaces a `wgmma_wait`, which the interpreter skips, with a `wait_smem_to_gmem`, which no kernel uses."""
        if equation.primitive is not primitives.wgmma_wait_p:
            return equation
        params = {"n": equation.params["n"] if "n" in equation.params else int(equation.invars[0].val)}
        params["wait_read_only"] = False
        return equation.replace(primitive=primitives.wait_smem_to_gmem_p, invars=[], params=params)

    def interpret_with_waits(self, jaxpr, *args):
        return original_interpret(self, jaxpr.replace(eqns=[*map(replace_wgmma_wait, jaxpr.eqns)]), *args)

    with (
        mock.patch.multiple(
            gpu_callbacks, wgmma=issue_wgmma, wait_smem_to_gmem=retire_wgmmas, wgmma_accumulator_deref=read_accumulator
        ),
        mock.patch.object(jaxpr_interpret.JaxprInterpreter, "interpret", interpret_with_waits),
    ):
        yield


def _cache_thread_compilation():
    """Compiles each jaxpr once. By default every interpreter thread recompiles it, fully optimized and without x64."""
    from jax._src.core import eval_jaxpr
    from jax._src.pallas.mosaic.interpret import thread_map

    has_x64, lock, programs = jax.config.jax_enable_x64, threading.Lock(), {}

    def run_thread(jaxpr, *args):
        with jax.enable_x64(has_x64):
            with lock:
                if jaxpr not in programs:
                    programs[jaxpr] = jit_unoptimized(partial(eval_jaxpr, jaxpr)).lower(*args).compile()
            jax.block_until_ready(programs[jaxpr](*args))

    return mock.patch.object(thread_map, "_run_jaxpr", run_thread)


@contextlib.contextmanager
def _use_gpu_interpreter():
    """Enables the GPU interpreter, with race detection."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params

    original_finish = gpu_callbacks.cluster_finished

    def finish_cluster_synchronously(*, token):
        # Finishing a cluster resets the vector clocks of all devices, which reports a false race unless synchronized.
        barrier = gpu_callbacks._get_shared_memory().barrier
        barrier.wait()
        token = original_finish(token=token)
        barrier.wait()
        return token

    with (
        mock.patch.object(gpu_callbacks, "cluster_finished", finish_cluster_synchronously),
        _emulate_async_wgmma(),
        params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=True)),
    ):
        yield


@contextlib.contextmanager
def use_kernel_backend(implementation):
    """Runs kernels on the attached device if `implementation` targets it, or else interpreted with race detection."""
    if is_on_hardware(implementation):
        yield
        return
    if implementation == "pallas_gpu":
        from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

        mode = _use_gpu_interpreter()
        get_races, reset_state = gpu_callbacks.get_races, gpu_callbacks.reset_gpu_interpret_mode_state
    else:
        from jax._src.pallas.mosaic.interpret import interpret_pallas_call

        # With two cores, as on a v4, grid axes that are declared parallel run concurrently.
        mode = pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2))
        get_races, reset_state = lambda: interpret_pallas_call.races, pltpu.reset_tpu_interpret_mode_state
    try:
        with mode, _cache_thread_compilation():
            yield
            jax.effects_barrier()
        # Older versions of JAX only print a race. This also fails if no kernel ran.
        assert not get_races().races_found, "RACE DETECTED"
    finally:
        jax._src.dispatch.runtime_tokens.clear()
        reset_state()


def run_kernel(implementation, function, *args):
    with use_kernel_backend(implementation):
        return jax.tree.map(np.asarray, jit_unoptimized(function)(*args))


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def trace_for_tpu(device_kind, function, *args):
    """Returns the jaxpr of `function(*args)`, and its StableHLO text for a TPU of `device_kind`."""
    device = AbstractDevice(device_kind=device_kind, num_cores=1, platform="tpu")
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(function).trace(*args)
        return traced.jaxpr, traced.lower(lowering_platforms=("tpu",)).as_text()


def walk_equations(jaxpr):
    """Yields the equations of `jaxpr` in program order, including those in loops, calls and kernels."""
    for equation in jaxpr.eqns:
        yield equation
        for subjaxpr in jaxprs_in_params(equation.params):
            yield from walk_equations(subjaxpr)


def estimate_vmem_bytes(call):
    """Estimates the VMEM of `call` as two buffers per block and three temporaries of the largest intermediate size."""

    def count_padded_bytes(aval):
        *leading, rows, lanes = (1, 1, *aval.shape)
        sublanes = 32 // max(aval.dtype.itemsize, 2)
        return math.prod(leading) * math.ceil(rows / sublanes) * math.ceil(lanes / 128) * 4096

    kernel = call.params["jaxpr"]
    # Zeroing a block broadcasts a constant to its shape, which allocates no memory.
    compute_equations = (
        equation for equation in walk_equations(kernel) if equation.primitive.name not in ("broadcast_in_dim", "swap")
    )
    values = [var.aval for equation in compute_equations for var in equation.outvars]
    return 2 * sum(count_padded_bytes(ref.aval) for ref in kernel.invars) + 3 * max(map(count_padded_bytes, values))
