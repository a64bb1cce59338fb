"""A conv's weight and bias gradients through a Pallas kernel."""

import functools
import operator

import jax
from jax import Array, lax

from jaxlayers._core.bias import compute_bias_grad
from jaxlayers._core.dtypes import cast_to_accumulator
from jaxlayers._dispatch.pallas import Accelerator, load_kernel, make_pallas_implementation
from jaxlayers._ops.conv.descriptor import ConvDescriptor
from jaxlayers._ops.conv.views import View, expand_to_2d, fold_depth
from pallas_kernels import conv_descriptor as pallas_conv

# From the most specialised kernel to the one that supports every ungrouped conv.
_KERNELS = ("depthwise_weight_grad", "few_channel_weight_grad", "dense_weight_grad")


def _check_support(accelerator: Accelerator, conv: ConvDescriptor) -> str | None:
    if len(set(conv.operand_dtypes)) > 1:
        return f"needs x and dy in one dtype, not {' and '.join(map(str, conv.operand_dtypes))}"
    kernel = load_kernel(accelerator, _get_kernel_name(accelerator, conv))
    return kernel.get_unsupported_reason(_to_pallas_descriptor(accelerator, _simplify_conv(accelerator, conv)))


def _get_kernel_name(accelerator: Accelerator, conv: ConvDescriptor) -> str:
    """If no kernel supports `conv`, returns the most general one, whose reason is the one to report."""
    return _find_kernel(accelerator, _simplify_conv(accelerator, conv)) or _KERNELS[-1]


def _simplify_conv(accelerator: Accelerator, conv: ConvDescriptor) -> ConvDescriptor:
    """Returns the conv that `_compute_gradients` passes to a kernel."""
    if view := _view_as_2d(conv):
        return _simplify_conv(accelerator, view.conv)
    if conv.group_count == 1 or _find_kernel(accelerator, conv):
        return conv
    return _simplify_conv(accelerator, conv.replace(group_count=1, has_bias=False))


def _run_kernel(accelerator: Accelerator, blocks: str, conv: ConvDescriptor, x: Array, dy: Array) -> list[Array]:
    gradients = _compute_gradients(accelerator, blocks, conv, x, dy)
    return [gradient.astype(conv.dtype) for gradient in gradients if gradient is not None]


def _compute_gradients(
    accelerator: Accelerator, blocks: str, conv: ConvDescriptor, x: Array, dy: Array
) -> pallas_conv.Gradients:
    """Reduces `conv` to two spatial axes, and to single groups, until a kernel supports it."""
    recurse = functools.partial(_compute_gradients, accelerator, blocks)
    if view := _view_as_2d(conv):
        dw, db = recurse(view.conv, view.convert_operand("x", x), view.convert_operand("y", dy))
        return view.restore_result("w", dw), db
    if name := _find_kernel(accelerator, conv):
        options = {"conv": _to_pallas_descriptor(accelerator, conv), "bias": conv.has_bias, "blocks": blocks}
        kernel = load_kernel(accelerator, name)
        # One call already fills the device, and a batched grid axis could exceed CUDA's limit.
        return jax.custom_batching.sequential_vmap(lambda x, dy: kernel.compute_weight_grad(x, dy, **options))(x, dy)
    grouped = (array.reshape(*array.shape[:-1], conv.group_count, -1) for array in (x, dy))
    run_group = functools.partial(recurse, conv.replace(group_count=1, has_bias=False))
    dw, _ = jax.vmap(run_group, in_axes=-2, out_axes=-2)(*grouped)
    return dw.reshape(conv.get_shape("w")), compute_bias_grad(cast_to_accumulator(dy)) if conv.has_bias else None


def _view_as_2d(conv: ConvDescriptor) -> View | None:
    """Returns None for a 2-D conv, and for a grouped 3-D conv, which must be split into its groups first."""
    if conv.rank == 1:
        return expand_to_2d(conv)
    return fold_depth(conv) if conv.rank == 3 and conv.group_count == 1 else None


def _find_kernel(accelerator: Accelerator, conv: ConvDescriptor) -> str | None:
    """Returns the first kernel that supports `conv` without any reduction."""
    if conv.rank != 2:
        return None
    pallas_descriptor = _to_pallas_descriptor(accelerator, conv)
    reasons = ((name, load_kernel(accelerator, name).get_unsupported_reason(pallas_descriptor)) for name in _KERNELS)
    return next((name for name, reason in reasons if reason is None), None)


def _to_pallas_descriptor(accelerator: Accelerator, conv: ConvDescriptor) -> pallas_conv.ConvDescriptor:
    """`pallas_kernels` has its own 2-D descriptor, since it imports nothing from jaxlayers."""
    get_pair = operator.itemgetter(0, 1)
    return pallas_conv.ConvDescriptor(
        batch_size=conv.batch_size,
        in_channels=conv.input_channels,
        out_channels=conv.output_channels,
        groups=conv.group_count,
        input_size=get_pair(conv.image_shape),
        output_size=get_pair(conv.output_shape),
        kernel_size=get_pair(conv.kernel_shape),
        stride=get_pair(conv.stride),
        dilation=get_pair(conv.dilation),
        padding=get_pair([low for low, _ in conv.padding]),
        dtype=conv.operand_dtypes[0],
        # The kernels have two precisions, and only on GPU is the lower one as accurate as XLA's "high".
        highest_precision=conv.is_highest_precision or (conv.precision == lax.Precision.HIGH and accelerator == "tpu"),
    )


def _is_weight_grad(conv: ConvDescriptor) -> bool:
    return conv.result_role == "w"


GPU = make_pallas_implementation("gpu", _check_support, _get_kernel_name, _run_kernel, has_pass=_is_weight_grad)
TPU = make_pallas_implementation("tpu", _check_support, _get_kernel_name, _run_kernel, has_pass=_is_weight_grad)
