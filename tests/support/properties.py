"""Hypothesis settings and random arguments for the property tests. PROPERTY_CASES sets the number of examples."""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

property_settings = settings(
    max_examples=int(os.environ.get("PROPERTY_CASES", 15)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
# For tests that compile kernels in every example: few examples, and no shrinking.
few_examples = settings(
    property_settings, max_examples=int(os.environ.get("PROPERTY_CASES", 3)), phases=[Phase.generate]
)
# Tests draw a seed, because Hypothesis starts from minimal values and its first few examples would be nearly equal.
seeds = st.integers(0, 1 << 32)


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def draw_strides(rng, rank, probability):
    """Draws strides or dilations: from 1 to 3 with the given `probability`, and otherwise all 1."""
    return tuple(rng.integers(1, 4, rank).tolist()) if rng.random() < probability else (1,) * rank


def draw_padding(rng, kernel):
    return rng.integers(-1, 4, (len(kernel), 2), endpoint=True).tolist()
