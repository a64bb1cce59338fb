"""Loads the outputs of other programs that are stored in tests/data/golden."""

import json

import jax
import numpy as np
import pytest

from support.paths import DATA_DIRECTORY

GOLDEN_DIRECTORY = DATA_DIRECTORY / "golden"


def parametrize_golden_cases(name):
    """Parametrizes a test with the `settings` and `arrays` of each case in NAME.json and NAME.npz."""
    settings = json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())
    arrays = np.load(GOLDEN_DIRECTORY / f"{name}.npz")
    values = [
        (settings[case], {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{case}/")})
        for case in settings
    ]
    return pytest.mark.parametrize(("settings", "arrays"), values, ids=list(settings))


def run_forward_and_backward(layer, dy, *args):
    y, backward = jax.vjp(layer, *args)
    return y, *backward(dy)
