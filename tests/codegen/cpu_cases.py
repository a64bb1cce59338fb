"""Public API calls that together cover every code path of the generated kernels."""

import dataclasses

import jax
import numpy as np
from support.cpu_configs import override_cpu_config

import jaxlayers as jl
from jaxlayers._ops.sum.descriptor import Formula, SumDescriptor
from jaxlayers._ops.sum.primitive import SUM

SPARSE_DENSITY = 0.05


@dataclasses.dataclass(frozen=True)
class Case:
    layer: str
    shapes: list  # of the operands, channels last regardless of the layout
    settings: dict = dataclasses.field(default_factory=dict)
    passes: str = "y dx dw"  # dw includes the bias gradient
    implementation: str = "cpu"
    dtype: str = "float32"
    lanes: int = 8
    threads: int = 1
    vmap_size: int = 0  # size of a `vmap` over all operands, or 0 for none
    forces_recompute: bool = False  # adds the zero weights and NaN that make Winograd kernels recompute directly
    is_sparse: bool = False  # zeroes most of x and dy, so that a Winograd weight gradient computes its term mask
    extra_kernels: int = 0  # in addition to one per pass

    @property
    def kernel_count(self):
        return len(self.passes.split()) + self.extra_kernels

    def override_environment(self):
        return override_cpu_config((self.lanes, self.threads))

    def _make_layer(self, library):
        extra_settings = {"implementation": self.implementation} if library is jl else {}

        def apply_layer(*arrays):
            return getattr(library, self.layer)(*arrays, **self.settings, **extra_settings)

        return jax.vmap(apply_layer) if self.vmap_size else apply_layer

    def make_function(self, library=jl):
        """Returns a function from dy and the operands to the results of the selected passes."""

        def run_passes(dy, *arrays):
            y, backward = jax.vjp(self._make_layer(library), *arrays)
            dx, *dw = backward(dy)
            return {name: result for name, result in {"y": y, "dx": dx, "dw": dw}.items() if name in self.passes}

        return run_passes

    def get_argument_types(self):
        shapes = list(self.shapes)
        if self.settings.get("layout") == "channels_first":
            shapes[0] = (shapes[0][0], shapes[0][-1], *shapes[0][1:-1])
            shapes[1:2] = [(w[-1], w[-2], *w[:-2]) for w in shapes[1:2]]
        arrays = [
            jax.ShapeDtypeStruct([self.vmap_size] * bool(self.vmap_size) + list(shape), self.dtype) for shape in shapes
        ]
        return [jax.eval_shape(self._make_layer(jl), *arrays), *arrays]

    def make_arguments(self):
        rng = np.random.default_rng(0)
        arrays = [
            rng.standard_normal(array_type.shape, np.float32).astype(array_type.dtype)
            for array_type in self.get_argument_types()
        ]
        if self.is_sparse:
            for array in arrays[:2]:
                array[rng.random(array.shape) > SPARSE_DENSITY] = 0
        if self.forces_recompute:
            _, x, w, *_ = arrays
            x.flat[[0, -1]], w.flat[[0, -1]] = np.nan, 0
        return arrays


class SumCase(Case):
    """A sum of `(x - mean) * dy`. Only `accelerate` dispatches to this kernel, and only for far larger arrays."""

    def make_function(self, library=jl):
        term = Formula("multiply", (Formula("subtract", (0, 1)), 2))
        fields = {"term": term, "shapes": tuple(self.shapes), "dtypes": (np.dtype(self.dtype),) * 3}
        op = SumDescriptor(api_name="sum", implementation="cpu", summed=self.settings["axes"], **fields)
        if library is jl:
            return lambda *arrays: SUM(op, *arrays)[0]
        return lambda x, mean, dy: ((x - mean) * dy).sum(op.summed)

    def get_argument_types(self):
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]


def make_sum_case(shape, mean_shape, axes, **options):
    return SumCase("sum", [shape, mean_shape, shape], {"axes": axes}, "y", **options)


def make_conv_case(x_shape, kernel, out_channels, passes="y dx dw", *, bias=True, **options):
    w_shape = (*kernel, x_shape[-1] // options.get("groups", 1), out_channels)
    return _make_case("conv", [x_shape, w_shape, (out_channels,)][: 2 + bias], passes, options)


def make_winograd_case(*args, **options):
    return make_conv_case(*args, **options, implementation="cpu_winograd")


def make_unary_case(name, x_shape, passes="y dx", **options):
    return _make_case(name, [x_shape], passes, options)


def _make_case(name, shapes, passes, options):
    fields = {field.name: options.pop(field.name) for field in dataclasses.fields(Case) if field.name in options}
    return Case(name, shapes, options, passes, **fields)


CHANNELS_FIRST, BFLOAT16, FLOAT16 = {"layout": "channels_first"}, {"dtype": "bfloat16"}, {"dtype": "float16"}
# Crops one end of each axis, and pads the other enough for entire windows to lie in the padding.
ASYMMETRIC_PADDING = {"padding": [(-1, 5), (4, -2)]}

CASES = {
    "vectorized over outputs": make_conv_case(
        (3, 9, 11, 37), (3, 2), 35, stride=(2, 1), **ASYMMETRIC_PADDING, threads=3
    ),
    "vectorized over outputs, channels first": make_conv_case(
        (2, 41, 19), (5,), 21, dilation=2, **CHANNELS_FIRST, **FLOAT16, lanes=4
    ),
    "chunked reduction": make_conv_case((1, 3, 4, 5, 75), (3, 3, 3), 67, "y", padding=1, lanes=16),
    "vectorized over groups": make_conv_case(
        (2, 7, 9, 38), (3, 3), 57, groups=19, **ASYMMETRIC_PADDING, **BFLOAT16, lanes=16, threads=64
    ),
    "vectorized over blocks and inputs": make_conv_case((3, 23, 19, 3), (3, 5), 1, **ASYMMETRIC_PADDING, threads=3),
    "vmap ensemble": make_conv_case(
        (2, 30, 13), (3,), 2, "y dw", vmap_size=3, bias=False, **CHANNELS_FIRST, lanes=4, threads=64
    ),
    "depthwise unpacked": make_conv_case(
        (2, 9, 11, 32), (3, 3), 32, groups=32, stride=2, **ASYMMETRIC_PADDING, **FLOAT16, threads=3
    ),
    "dense unpacked": make_conv_case((2, 9, 11, 3), (3, 3), 32, "y", padding=1, lanes=16, threads=64),
    "vectorized over pixels": make_conv_case(
        (3, 37, 41, 10), (1, 1), 22, "y dx", groups=2, **CHANNELS_FIRST, **BFLOAT16, threads=3
    ),
    "winograd term mask": make_winograd_case(
        (3, 25, 23, 37), (3, 5), 35, "dw", stride=(1, 2), padding=1, is_sparse=True
    ),
    "winograd term mask, channels first": make_winograd_case(
        (2, 301, 38), (4,), 42, "dw", groups=2, dilation=3, **CHANNELS_FIRST, is_sparse=True, lanes=16, threads=3
    ),
    "winograd": make_winograd_case((2, 9, 11, 19), (3, 3), 21, padding=1, forces_recompute=True, threads=3),
    "winograd, strided": make_winograd_case(
        (2, 37, 18), (5,), 22, stride=2, padding=[(7, -1)], groups=2, **CHANNELS_FIRST, **BFLOAT16, lanes=16, threads=64
    ),
    "lrn on the last axis": make_unary_case("lrn", (67, 37), threads=3),
    "lrn on an inner axis": make_unary_case(
        "lrn", (2, 19, 151), axis=1, size=13, beta=0.6, **FLOAT16, lanes=16, threads=64
    ),
    "lrn with few channels": make_unary_case("lrn", (5, 3), "dx", size=3, beta=1.0, **BFLOAT16, lanes=4),
    "max": make_unary_case(
        "max_pool", (2, 9, 11, 19), window=3, stride=2, **ASYMMETRIC_PADDING, ceil_mode=True, threads=3
    ),
    "separable max, channels first": make_unary_case(
        "max_pool", (3, 13, 9, 7), window=(4, 2), stride=1, dilation=2, **CHANNELS_FIRST, **BFLOAT16, lanes=4
    ),
    "mean": make_unary_case(
        "avg_pool", (2, 31, 21), window=2, stride=3, padding=[(3, 4)], **FLOAT16, lanes=16, threads=64
    ),
    "separable mean, channels first": make_unary_case(
        "avg_pool",
        (3, 9, 11, 7),
        window=5,
        stride=2,
        **ASYMMETRIC_PADDING,
        count_include_pad=False,
        **CHANNELS_FIRST,
        threads=64,
    ),
    "max along rows": make_unary_case(
        "max_pool", (2, 5, 61, 3), window=3, stride=2, padding=1, ceil_mode=True, **CHANNELS_FIRST, threads=64
    ),
    "mean along rows": make_unary_case(
        "avg_pool",
        (2, 43, 3),
        window=5,
        stride=3,
        padding=2,
        count_include_pad=False,
        **CHANNELS_FIRST,
        **BFLOAT16,
        lanes=16,
    ),
    "global max": make_unary_case("max_pool", (2, 3, 7, 37), window=(3, 7), extra_kernels=1, **FLOAT16, threads=3),
    "global max, channels first": make_unary_case(
        "max_pool", (2, 3, 7, 5), window=(3, 7), extra_kernels=1, **CHANNELS_FIRST, lanes=16
    ),
    "global mean, channels first": make_unary_case("avg_pool", (2, 531, 3), window=531, **CHANNELS_FIRST, lanes=4),
    "column sums": make_sum_case((2, 67, 4107), (2, 1, 4107), (1,), **FLOAT16, lanes=16, threads=3),
    "long row sums": make_sum_case((3, 5, 4171), (1, 5, 1), (0, 2), threads=64),
    "short row sums": make_sum_case((7, 401, 21), (1, 1, 21), (0, 2), **BFLOAT16, lanes=4),
}
