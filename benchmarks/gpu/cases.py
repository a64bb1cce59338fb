"""The full-size layers on which the Pallas kernels are lowered, compiled and timed."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxlayers as jl

BATCH_SIZE = 128
DTYPES = ("bfloat16", "float32")


class LrnCase(NamedTuple):
    image_size: int
    channels: int
    axis: int
    backward: bool
    batch_size: int = BATCH_SIZE

    @property
    def reference_implementation(self) -> str:
        return "xla"

    def get_operand_types(self, dtype: str) -> list[jax.ShapeDtypeStruct]:
        image_shape = (self.image_size, self.image_size)
        shape = (*image_shape, self.channels) if self.axis == -1 else (self.channels, *image_shape)
        return [jax.ShapeDtypeStruct((self.batch_size, *shape), dtype)] * (1 + self.backward)

    def run_pass(self, implementation: Any, x: Array, dy: Array | None = None, *, precision: Any = None) -> list[Array]:
        layer = functools.partial(jl.lrn, axis=self.axis, implementation=implementation)
        return [layer(x)] if dy is None else list(jax.vjp(layer, x)[1](dy))


class ConvCase(NamedTuple):
    image_size: int
    in_channels: int
    out_channels: int
    kernel_size: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    batch_size: int = BATCH_SIZE
    bias: bool = True

    @property
    def reference_implementation(self) -> str:
        """The implementation to check against. It is not "xla", for which cuDNN may select FFT or Winograd."""
        return "direct"

    def get_operand_types(self, dtype: str) -> list[jax.ShapeDtypeStruct]:
        output_size = (self.image_size + 2 * self.padding - self.kernel_size) // self.stride + 1
        shapes = (self.image_size, self.image_size, self.in_channels), (output_size, output_size, self.out_channels)
        return [jax.ShapeDtypeStruct((self.batch_size, *shape), dtype) for shape in shapes]

    def run_pass(self, implementation: Any, x: Array, dy: Array, *, precision: Any = None) -> list[Array]:
        options: Any = {"stride": self.stride, "padding": self.padding, "groups": self.groups, "precision": precision}
        if self.bias:
            return list(jl.conv_weight_grad(x, dy, self.kernel_size, implementation=implementation, **options))
        w = jnp.zeros((self.kernel_size, self.kernel_size, self.in_channels // self.groups, self.out_channels), x.dtype)
        return list(jax.vjp(lambda w: jl.conv(x, w, implementation=implementation, **options), w)[1](dy))


Case = LrnCase | ConvCase

# The families that are most likely to be faster than XLA come first.
FAMILIES: dict[str, dict[str, Case]] = {
    "lrn": {
        f"{name}_{layout}_{pass_name}": LrnCase(image_size, channels, axis, pass_name == "backward")
        for name, image_size, channels in (("lrn55", 55, 96), ("lrn27", 27, 256))
        for layout, axis in (("last", -1), ("first", 1))
        for pass_name in ("forward", "backward")
    },
    "depthwise": {
        "depthwise112": ConvCase(112, 32, 32, 3, padding=1, groups=32),
        "depthwise56_stride2": ConvCase(56, 144, 144, 3, stride=2, padding=1, groups=144),
        "depthwise14_7x7": ConvCase(14, 384, 384, 7, padding=3, groups=384),
    },
    "few_channel": {
        "alex1": ConvCase(227, 3, 96, 11, stride=4),
        "res_stem": ConvCase(224, 3, 64, 7, stride=2, padding=3),
    },
    "dense": {
        "alex2": ConvCase(27, 96, 256, 5, padding=2),
        "alex2_groups2": ConvCase(27, 96, 256, 5, padding=2, groups=2),
        "alex3": ConvCase(13, 256, 384, 3, padding=1),
        "res56": ConvCase(56, 64, 64, 3, padding=1),
        "res28_stride2": ConvCase(28, 128, 256, 3, stride=2, padding=1),
        "res14": ConvCase(14, 256, 256, 3, padding=1),
        "res7": ConvCase(7, 512, 512, 3, padding=1),
        "res14_1x1": ConvCase(14, 1024, 256, 1),
    },
}
CASES = {name: case for cases in FAMILIES.values() for name, case in cases.items()}
# A result applies only within the measured range of sizes, so cases with these name prefixes run at more sizes.
_SIZE_OVERRIDES: dict[str, dict[str, dict[str, Any]]] = {
    "lrn55": {
        "small": {"batch_size": 256, "image_size": 16, "channels": 32},
        "large": {"image_size": 56, "channels": 256},
    },
    "lrn27": {"batch32": {"batch_size": 32}},
    "depthwise56_stride2": {"batch32": {"batch_size": 32}},
    "depthwise112": {
        "deep": {"batch_size": 256, "image_size": 7, "in_channels": 960, "out_channels": 960, "groups": 960}
    },
    "res_stem": {
        "batch32": {"batch_size": 32},
        "narrow": {"batch_size": 256, "out_channels": 32, "kernel_size": 3, "padding": 1},
    },
    "res7": {"batch32": {"batch_size": 32}},
}


class Trial(NamedTuple):
    """A case and dtype for `benchmarks.kernels`. If `tuned_by` names another trial, only its best blocks are timed."""

    case: Case
    dtype: str
    tuned_by: str | None = None


def make_trials(family: str) -> dict[str, Trial]:
    """Returns the trials of `family` by name. A conv without a bias is a separate program, timed but not tuned."""
    cases = dict(FAMILIES[family])
    for (name, case), (prefix, overrides) in itertools.product(FAMILIES[family].items(), _SIZE_OVERRIDES.items()):
        if name.startswith(prefix):
            cases |= {f"{name}_{suffix}": case._replace(**sizes) for suffix, sizes in overrides.items()}
    trials: dict[str, Trial] = {}
    for dtype in DTYPES:
        trials |= {f"{name} {dtype}": Trial(case, dtype) for name, case in cases.items()}
        for name, case in cases.items():
            if isinstance(case, ConvCase):
                trials[f"{name} {dtype} no bias"] = Trial(case._replace(bias=False), dtype, tuned_by=f"{name} {dtype}")
    return trials
