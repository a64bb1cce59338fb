"""Wraps Pallas kernels as implementations. Pallas is imported only when a kernel is first used."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Literal

from jax import Array

from jaxlayers._dispatch.descriptor import OpDescriptor
from jaxlayers._dispatch.implementation import Implementation, Run
from jaxlayers._dispatch.target import Target

Accelerator = Literal["gpu", "tpu"]


def load_kernel(accelerator: Accelerator, name: str) -> ModuleType:
    """Imports the kernel that results files call `name`: "lrn" or "<family>_weight_grad"."""
    module = name if name == "lrn" else f"weight_grad.{name.removesuffix('_weight_grad')}"
    return importlib.import_module(f"pallas_kernels.{accelerator}.{module}")


def make_pallas_implementation[T: OpDescriptor](
    accelerator: Accelerator,
    check_support: Callable[[Accelerator, T], str | None],
    get_kernel_name: Callable[[Accelerator, T], str],
    run: Callable[..., list[Array]],
    has_pass: Callable[[T], bool] = lambda op: True,
) -> Implementation[T]:
    """Returns the implementation that runs a layer's Pallas kernels on `accelerator`.

    `get_kernel_name(accelerator, op)` returns the kernel's name, and `run(accelerator, blocks, op, *operands)` calls it
    with a key of its module's `BLOCKS`.
    """

    def check_static_support(op: T, target: Target) -> str | None:
        return check_support(accelerator, op) if op.is_static else "needs every size to be known, not symbolic"

    def bind_blocks(blocks: str) -> Run:
        return lambda op, target, *operands: run(accelerator, blocks, op, *operands)

    def get_variants(op: T) -> dict[str, Run]:
        kernel = load_kernel(accelerator, get_kernel_name(accelerator, op))
        return {blocks: bind_blocks(blocks) for blocks in kernel.BLOCKS}

    def run_default_variant(op: T, target: Target, *operands: Array) -> list[Array]:
        return next(iter(get_variants(op).values()))(op, target, *operands)

    return Implementation(
        name=f"pallas_{accelerator}",
        run=run_default_variant,
        estimate_cost=None,
        check_support=check_static_support,
        has_pass=has_pass,
        platform="cuda" if accelerator == "gpu" else "tpu",
        needs_one_device=True,
        runs_while_tracing=True,
        get_kernel_name=functools.partial(get_kernel_name, accelerator),
        get_variants=get_variants,
    )
