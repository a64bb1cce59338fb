"""Generates a random layer for each seed, with sizes that leave remainders and with irregular padding."""

import math
from random import Random

from cpu_cases import make_conv_case, make_unary_case
from support.cpu_configs import LANE_COUNTS, THREAD_COUNTS

MAX_MULTIPLY_ADDS = 20_000_000
# Choices of the group count, and of the input and output channels per group.
CHANNEL_CHOICES = [
    ([1, 1, 2], [8, 17, 32, 37, 70], [8, 16, 21, 32, 67]),
    ([3, 8, 16, 19, 32, 48], [1], [1, 1, 1, 2]),
    ([2, 5, 17], [2, 3, 4, 9], [1, 2, 3, 8]),
    ([1], [1, 3, 13, 33], [1, 2, 3]),
    ([1], [1, 2, 3, 16], [6, 16, 32, 48]),
]


def draw_random_case(seed):
    rng = Random(seed)
    case_fields = {
        "dtype": rng.choice(["float32", "float32", "bfloat16", "float16"]),
        "lanes": rng.choice(LANE_COUNTS),
        "threads": rng.choice(THREAD_COUNTS),
        "vmap_size": rng.choice([0, 0, 0, 0, 2]),
    }
    draw_case = rng.choice([_draw_conv_case, _draw_conv_case, _draw_conv_case, _draw_pool_case, _draw_lrn_case])
    return draw_case(rng, case_fields)


def _draw_windows(rng, dilations):
    """Returns the image shape, the window shape, the dilation, and a dict of the other settings."""
    rank, axes = rng.choice([1, 2, 2, 3]), []
    for _ in range(rank):
        window = rng.choice([1, 2, 3, 3, 3, *[(4, 7, 13, 33), (4, 5, 7), ()][rank - 1]])
        dilation, stride = rng.choice(dilations), rng.choice([1, 1, 1, 2, 2, 3, 5])
        span = (window - 1) * dilation + 1
        padding = tuple(rng.choice([0, 0, span // 2, span // 2, -1, -2, span + 1]) for _ in range(2))
        min_size = max(1 - sum(min(amount, 0) for amount in padding), span - sum(padding))
        axes.append((min_size + rng.randint(0, rng.choice([3, [300, 40, 9][rank - 1]])), window, dilation))
        axes[-1] += (stride, padding)
    image, window, dilation, stride, padding = zip(*axes, strict=True)
    layout = rng.choice(["channels_last", "channels_last", "channels_first"])
    return image, window, dilation, {"stride": stride, "padding": padding, "layout": layout}


def _draw_conv_case(rng, case_fields):
    image, kernel, dilation, settings = _draw_windows(rng, [1, 1, 1, 2, 3])
    groups, in_channels, out_channels = map(rng.choice, rng.choice(CHANNEL_CHOICES))
    x_shape = (rng.choice([1, 2, 5]), *image, groups * in_channels)
    if math.prod([*x_shape, *kernel, out_channels]) > MAX_MULTIPLY_ADDS:
        return _draw_conv_case(rng, case_fields)
    implementation = rng.choice(["cpu", "cpu", "cpu_winograd"])
    settings |= {"dilation": dilation, "groups": groups, "bias": rng.random() < 0.5}
    # lax multiplies NaN by the zeros that it inserts for a stride, but direct convolution does not.
    case_fields["forces_recompute"] = max(settings["stride"]) == 1 and rng.random() < 0.7
    return make_conv_case(
        x_shape, kernel, groups * out_channels, **settings, **case_fields, implementation=implementation
    )


def _draw_pool_case(rng, case_fields):
    name = rng.choice(["max_pool", "avg_pool"])
    image, window, dilation, settings = _draw_windows(rng, [1, 1, 2, 3] if name == "max_pool" else [1])
    settings |= {"dilation": dilation} if name == "max_pool" else {"count_include_pad": rng.random() < 0.5}
    if rng.random() < 0.2:
        window, settings = image, {"layout": settings["layout"]}
    x_shape = (rng.choice([1, 3]), *image, rng.choice([1, 3, 16, 19, 70]))
    return make_unary_case(name, x_shape, window=window, ceil_mode=rng.random() < 0.5, **settings, **case_fields)


def _draw_lrn_case(rng, case_fields):
    x_shape = [rng.choice([1, 2, 7, 33]), rng.choice([1, 3, 16, 37, 130]), rng.choice([1, 5, 16, 150])]
    settings = {"size": rng.choice([1, 2, 3, 4, 5, 11, 12, 40]), "beta": rng.choice([0.5, 0.75, 1, 0.6])}
    settings |= {"axis": rng.randrange(3), "convention": rng.choice(["onednn", "torch", "onnx"])}
    if math.prod(x_shape) * x_shape[settings["axis"]] > MAX_MULTIPLY_ADDS:
        return _draw_lrn_case(rng, case_fields)
    return make_unary_case("lrn", tuple(x_shape), alpha=1.5, **settings, **case_fields)
