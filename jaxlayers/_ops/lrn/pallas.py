"""The "pallas_gpu" and "pallas_tpu" implementations of LRN."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlayers._dispatch.pallas import Accelerator, load_kernel, make_pallas_implementation
from jaxlayers._ops.lrn.descriptor import LrnDescriptor


def _get_unsupported_reason(accelerator: Accelerator, lrn: LrnDescriptor) -> str | None:
    kernel = load_kernel(accelerator, "lrn")
    return kernel.get_unsupported_reason(lrn.formula.apply, len(lrn.operands), lrn.collapsed_shape, lrn.dtype)


def _run_lrn(accelerator: Accelerator, blocks: str, lrn: LrnDescriptor, *operands: Array) -> list[Array]:
    @jax.custom_batching.custom_vmap
    def call_kernel(*operands: Array) -> Array:
        views = (operand.reshape(lrn.collapsed_shape) for operand in operands)
        return load_kernel(accelerator, "lrn").compute_lrn(lrn.formula.apply, *views, blocks=blocks).reshape(lrn.shape)

    @call_kernel.def_vmap
    def merge_vmap_axis(axis_size: int, in_batched: Sequence[bool], *operands: Array) -> tuple[Array, bool]:
        batched = lrn.add_leading_axis(axis_size)
        arrays = [jnp.broadcast_to(operand, batched.shape) for operand in operands]
        if batched.is_empty:
            return arrays[0], True
        if reason := _get_unsupported_reason(accelerator, batched):
            raise ValueError(
                f'lrn: implementation="pallas_{accelerator}" {reason}, so under jax.vmap it cannot run '
                f'{batched.layer_name}. These can: "auto", "xla".'
            )
        return _run_lrn(accelerator, blocks, batched, *arrays)[0], True

    return [call_kernel(*operands)]


GPU = make_pallas_implementation("gpu", _get_unsupported_reason, lambda *_: "lrn", _run_lrn)
TPU = make_pallas_implementation("tpu", _get_unsupported_reason, lambda *_: "lrn", _run_lrn)
