"""Lists the conv implementations for table-driven tests, and finds those that a program uses."""

import re

import jax
import jax.numpy as jnp

# Each conv implementation that runs on CPU, and which of "float64", "export" and "automatic mesh" it does not support.
CONV_IMPLEMENTATIONS = {
    "xla": [],
    "cpu": ["float64", "export", "automatic mesh"],
    "cpu_winograd": ["float64", "export", "automatic mesh"],
    "direct": [],
    "im2col": [],
    "depthwise": [],
    "winograd": [],
    "fft": [],
}


def list_convs_supporting(feature):
    return [name for name, unsupported in CONV_IMPLEMENTATIONS.items() if feature not in unsupported]


def parse_conv_passes(text):
    """Maps each conv pass in the program's `text` to the implementation that its scope names."""
    return dict(re.findall(r"conv_((?:transposed_)?(?:forward|input_grad|weight_grad))_(\w+)", text))


def find_conv_passes(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return parse_conv_passes(jax.jit(function).lower(*arguments).as_text(debug_info=True))
