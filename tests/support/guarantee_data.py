"""Input data for the guarantee tests. Hypothesis draws a compact `InputSpec`, from which NumPy builds the arrays."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from support import direct_conv
from support.guarantee_layers import Inputs

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_MIN_NORMAL = float(np.finfo(np.float32).smallest_normal)
MAX_SMALL_INTEGER = 8  # keeps every sum here, even in multiples of 0.5, far below 2**24
LARGE_VALUES = [1e20, -9999.0, 1e7, -1e30, FLOAT32_MAX, -FLOAT32_MAX]
NON_FINITE_VALUES = [math.nan, math.inf, -math.inf]
MASKED_FILL_VALUES = [-9999.0, 30.0, 300.0, -1e6, -1e9, 1e15, 1e30]
SEEDS = st.integers(0, 2**32 - 1)


def draw_float32_normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def draw_small_integers(rng, shape):
    """Draws small non-zero integers. A zero weight would make a Winograd kernel fall back to direct convolution."""
    return rng.integers(1, MAX_SMALL_INTEGER + 1, shape) * rng.choice([-1, 1], shape)


def draw_magnitudes(rng, shape):
    return 10 ** rng.uniform(-8, 8, shape)


def drop_elements(rng, array, density=0.02):
    return array * (rng.random(array.shape, np.float32) < density)


def _make_coordinates(shape):
    """Returns the indices along each spatial axis, in arrays that broadcast to `shape`."""
    return np.indices(shape, sparse=True)[3:-1]


def _draw_decaying(rng, shape, rate_count):
    """Draws noise times exp(-rate * t) along one spatial axis. `rate_count` is 1 or the number of channels."""
    coordinates = _make_coordinates(shape)
    rates = 10 ** rng.uniform(-1.5, 0.5, rate_count)
    return draw_float32_normal(rng, shape) * np.exp(-rates * coordinates[rng.integers(len(coordinates))])


def draw_smooth(rng, shape):
    """Draws a plane wave with a period of at least 100 pixels, and a phase for each row and channel."""
    phases = rng.uniform(0, 2 * np.pi, (*shape[:3], *[1] * len(shape[3:-1]), shape[-1]))
    return np.sin(phases + sum(rng.uniform(0.005, 0.06) * indices for indices in _make_coordinates(shape)))


def draw_first_difference(rng, shape):
    """Draws the gradient of a loss on first differences along the last spatial axis, along which it sums to zero."""
    noise = draw_float32_normal(rng, shape)
    return noise if shape[-2] == 1 else np.diff(noise[..., 1:, :], axis=-2, prepend=0, append=0)


def draw_alternating(rng, shape):
    """Draws one amplitude for each row and channel, whose sign alternates from pixel to pixel."""
    amplitudes = draw_float32_normal(rng, (*shape[:3], *[1] * len(shape[3:-1]), shape[-1]))
    return amplitudes * (1 - 2 * (sum(_make_coordinates(shape)) % 2))


GENERAL_DISTRIBUTIONS = {
    "normal": draw_float32_normal,
    "large mean": lambda rng, shape: draw_float32_normal(rng, shape) + 1000,
    "constant": lambda rng, shape: np.full(shape, draw_float32_normal(rng, ())),
    "rectified": lambda rng, shape: np.maximum(draw_float32_normal(rng, shape), 0),
    "per-channel scale": lambda rng, shape: draw_float32_normal(rng, shape) * 10 ** rng.uniform(-6, 6, shape[-1]),
    "integer": draw_small_integers,
}
DECAYING_DISTRIBUTIONS = {
    "decaying": lambda rng, shape: _draw_decaying(rng, shape, 1),
    "decaying per channel": lambda rng, shape: _draw_decaying(rng, shape, shape[-1]),
}
POSITIVE_DISTRIBUTIONS = {
    "positive, wide range": draw_magnitudes,
    "positive": lambda rng, shape: np.abs(draw_float32_normal(rng, shape)),
}
SPARSE_DISTRIBUTIONS = {
    "sparse": lambda rng, shape: drop_elements(rng, np.abs(draw_float32_normal(rng, shape))),
    "sparse, wide range": lambda rng, shape: drop_elements(rng, draw_magnitudes(rng, shape)),
}
DISTRIBUTIONS = {
    **GENERAL_DISTRIBUTIONS,
    **DECAYING_DISTRIBUTIONS,
    **POSITIVE_DISTRIBUTIONS,
    **SPARSE_DISTRIBUTIONS,
    "negative, wide range": lambda rng, shape: -draw_magnitudes(rng, shape),
    "zero": lambda rng, shape: np.zeros(shape),
    "smooth": draw_smooth,
    "first difference": draw_first_difference,
    "alternating": draw_alternating,
}
PATTERNS = ["element", "pixel", "block", "edge", "later pixels", "some pixels", "some elements", "channel"]


class Region(NamedTuple):
    """A subset of an array's elements. In the weights, a pixel is a tap."""

    pattern: str
    inverted: bool
    seed: int

    def make_mask(self, shape):
        rng, spatial = np.random.default_rng(self.seed), shape[3:-1]
        mask = np.zeros(shape, bool)
        pixels = np.moveaxis(mask, -1, 0)  # a view whose last axes are the spatial ones
        match self.pattern:
            case "element":
                mask[tuple(rng.integers(shape))] = True
            case "pixel":
                pixels[..., *rng.integers(spatial)] = True
            case "block":
                bounds = [sorted(rng.integers(size, size=2)) for size in spatial]
                pixels[..., *[slice(first, last + 1) for first, last in bounds]] = True
            case "edge":
                np.moveaxis(mask, 3 + rng.integers(len(spatial)), 0)[rng.choice([0, -1])] = True
            case "later pixels":
                indices = np.arange(math.prod(spatial)).reshape(spatial)
                pixels[:] = indices > rng.integers(indices.size)
            case "some pixels":
                pixels[:] = rng.random(shape[:-1], np.float32) < rng.choice([0.01, 0.05, 0.3])
            case "some elements":
                mask[:] = rng.random(shape, np.float32) < rng.choice([0.001, 0.05, 0.5])
            case "channel":
                pixels[rng.integers(shape[-1])] = True
        return ~mask if self.inverted else mask


class Fill(NamedTuple):
    array: str
    value: float
    region: Region


class MaskedFill(NamedTuple):
    """Masks the later taps, and fills the pixels of x or dy that the leading results read only through those taps."""

    mask: str  # "PixelCNN A" and "PixelCNN B" follow raster order; "causal" follows the last spatial axis
    array: str
    value: float
    unfilled_fraction: float

    def make_tap_mask(self, shape):
        kernel = shape[3:-1]
        taps, center = np.indices(kernel), np.array(kernel) // 2
        if self.mask == "causal":
            is_kept = taps[-1] <= center[-1]
        else:
            last_tap = np.ravel_multi_index(center, kernel) - (self.mask == "PixelCNN A")
            is_kept = np.ravel_multi_index(taps, kernel) <= max(last_tap, 0)
        return is_kept[..., None]

    def make_result_mask(self, shape):
        """Returns the elements that the loss reads: the leading ones of y, or the trailing ones of dx."""
        axis = len(shape) - 2 if self.mask == "causal" else 3
        indices = np.indices(shape, sparse=True)[axis]
        indices = indices if self.array == "x" else shape[axis] - 1 - indices
        return np.broadcast_to(indices < math.ceil(self.unfilled_fraction * shape[axis]), shape)

    def apply_to(self, layer, inputs):
        w = inputs.w * self.make_tap_mask(inputs.w.shape)
        if self.array == "x":
            is_kept = self.make_result_mask(inputs.dy.shape)
            is_read = direct_conv.find_read_inputs(layer, is_kept, w != 0)
            return inputs._replace(x=np.where(is_read, inputs.x, self.value), w=w, dy=inputs.dy * is_kept)
        is_kept = self.make_result_mask(inputs.x.shape)
        is_read = direct_conv.find_read_outputs(layer, is_kept, w != 0)
        return inputs._replace(x=inputs.x * is_kept, w=w, dy=np.where(is_read, inputs.dy, self.value))


def round_to_float32(array):
    """Also flushes denormals to zero, as XLA does, so that float64 references see the same operands."""
    return np.where(np.abs(array) < FLOAT32_MIN_NORMAL, 0, array).astype(np.float32)


class InputSpec(NamedTuple):
    seed: int
    distributions: dict[str, str]
    fills: tuple[Fill, ...] = ()
    unread_fill: float | None = None  # for the elements of x that only masked outputs read
    masked_fill: MaskedFill | None = None

    @property
    def signature(self):
        """The spec without its seeds and bias. Specs with equal signatures are too similar to run both."""
        fills = frozenset((name, str(value), region.pattern) for name, value, region in self.fills)
        return *(self.distributions[name] for name in ("x", "w", "dy")), fills, self.unread_fill, self.masked_fill

    def make_inputs(self, layer):
        rng = np.random.default_rng(self.seed)
        arrays = {
            name: round_to_float32(DISTRIBUTIONS[distribution](rng, layer.get_shape(name)))
            for name, distribution in self.distributions.items()
        }
        for name, value, region in self.fills:
            arrays[name][region.make_mask(layer.get_shape(name))] = value
        if not layer.bias:
            arrays["b"][:] = 0
        if self.unread_fill is not None:
            is_read = direct_conv.find_read_inputs(layer, arrays["dy"] != 0, np.ones_like(arrays["w"]))
            arrays["x"][~is_read] = self.unread_fill
        return self.masked_fill.apply_to(layer, Inputs(**arrays)) if self.masked_fill else Inputs(**arrays)


def regions(patterns=PATTERNS, inverted=(False, True)):
    return st.builds(Region, st.sampled_from(patterns), st.sampled_from(inverted), SEEDS)


def _fills(array_names, values, region_strategy):
    return st.builds(Fill, st.sampled_from(array_names), st.sampled_from(values), region_strategy)


_NO_FILLS, _NONE = st.just(()), st.none()
_dy_masks = _fills(["dy"], [0.0], regions())
_any_fills = st.one_of(
    _dy_masks,
    _fills(["x", "x", "b"], [0.0], regions()),
    _fills(["w"], [0.0], regions(["element", "pixel", "later pixels", "edge", "some elements"], [False])),
    _fills(["w"], [0.0], regions()),
    _fills(["x", "x", "dy", "dy", "w"], LARGE_VALUES, regions(inverted=[False])),
    _fills(
        ["x", "x", "dy", "dy", "w", "b"], NON_FINITE_VALUES, regions(["element", "element", "pixel", "block"], [False])
    ),
)


def _distributions(default=("normal",), **choices):
    """Returns a strategy for the distribution of each input: one of its `choices`, or else of `default`."""
    return st.fixed_dictionaries({name: st.sampled_from(choices.get(name, default)) for name in Inputs._fields})


def _input_specs(distributions, fills=_NO_FILLS, unread_fill=_NONE, masked_fill=_NONE):
    return st.builds(InputSpec, SEEDS, distributions, fills, unread_fill, masked_fill)


def _fill_tuples(max_size):
    return st.integers(0, max_size).flatmap(lambda size: st.tuples(*[_any_fills] * size))


_mixed_distributions = _distributions(["normal"] * len(GENERAL_DISTRIBUTIONS) + list(GENERAL_DISTRIBUTIONS))
_DECAYING, _SMOOTH, _ZERO_SUM = (
    list(DECAYING_DISTRIBUTIONS),
    ["large mean", "smooth"],
    ["first difference", "alternating"],
)
_NON_NEGATIVE = [*SPARSE_DISTRIBUTIONS, *POSITIVE_DISTRIBUTIONS]
# Each scenario covers all three passes: x takes the role in y and dw that dy takes in dx.
SCENARIOS = {
    "general": _input_specs(_mixed_distributions, _fill_tuples(3)),
    "no-data pixels": _input_specs(
        _mixed_distributions,
        st.builds(lambda fills, mask: (*fills, mask), _fill_tuples(1), _dy_masks),
        st.sampled_from(LARGE_VALUES),
    ),
    "masked taps": _input_specs(
        _distributions(),
        masked_fill=st.builds(
            MaskedFill,
            st.sampled_from(["PixelCNN A", "PixelCNN B", "causal"]),
            st.sampled_from(["x", "dy"]),
            st.sampled_from(MASKED_FILL_VALUES),
            st.sampled_from([0.75, 0.5, 0.3]),
        ),
    ),
    "decaying": _input_specs(
        _distributions(x=_DECAYING, dy=["normal", *_DECAYING], w=["normal", "normal", *_DECAYING])
        | _distributions(dy=_DECAYING)
    ),
    "cancelling": _input_specs(
        _distributions(x=_SMOOTH, dy=_ZERO_SUM, w=["normal", *_ZERO_SUM])
        | _distributions(x=_ZERO_SUM, dy=_SMOOTH, w=["normal", *_ZERO_SUM])
    ),
    "one-signed": _input_specs(
        _distributions(
            _NON_NEGATIVE,
            w=[*POSITIVE_DISTRIBUTIONS, *POSITIVE_DISTRIBUTIONS, *SPARSE_DISTRIBUTIONS, "negative, wide range"],
            b=["zero", "positive"],
        )
    ),
    "integers": _input_specs(_distributions(["integer"]), _fill_tuples(1)),
}


@st.composite
def input_specs(draw, scenario=None):
    """Draws a spec of `scenario`, or of any scenario if that is None."""
    return draw(SCENARIOS[scenario or draw(st.sampled_from(["general", "general", *SCENARIOS]))])


class LocalityProbe(NamedTuple):
    """The elements of y and dx that must stay constant while the inputs that they do not read are perturbed."""

    region: Region
    one_channel: bool
    new_value: float | None  # None draws a random value for each perturbed element


class Corruption(NamedTuple):
    """A value to write into one example, group or vmap index."""

    axis: str
    arrays: tuple[str, ...]
    value: float
    region: Region


locality_probes = st.builds(
    LocalityProbe,
    regions(["pixel", "element", "block", "edge", "later pixels", "some pixels"], [False]),
    st.booleans(),
    st.sampled_from([None, 0.0, *LARGE_VALUES]),
)


def corruptions(layer):
    """Returns a strategy for corruptions, which yields None if `layer` has one example, group and vmap index."""
    counts = {"vmap index": layer.vmap_size, "group": layer.groups, "example": layer.batch}
    choices = []
    for axis in [axis for axis, count in counts.items() if count > 1]:
        names = ["x", "dy"] if axis == "example" else ["w", "x", "dy"]
        if axis == "vmap index":
            names = [name for name in names if layer.get_shape(name)[0] > 1]
        targets = st.sampled_from([*[(name,) for name in names], tuple(names)])
        values = st.sampled_from([math.nan, 0.0, math.nan, 0.0, math.inf, FLOAT32_MAX])
        choices.append(st.builds(Corruption, st.just(axis), targets, values, regions(["element", "pixel", "block"])))
    return st.one_of(choices) if choices else st.none()
