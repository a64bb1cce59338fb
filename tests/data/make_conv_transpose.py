"""Stores the results of PyTorch's transposed convs, for tests/ops/conv/test_conv_transpose.py."""

import json
from pathlib import Path

# The shapes of x and w, and the settings.
CASES = {
    "doubling": ((2, 3, 4, 5), (3, 2, 4, 4), {"stride": 2, "padding": 1}),
    "odd_kernel": (
        (1, 4, 3, 4),
        (4, 3, 3, 2),
        {"stride": [2, 3], "padding": [1, 0], "output_padding": [1, 2], "groups": 2},
    ),
    "dilated_signal": ((2, 2, 6), (2, 3, 3), {"dilation": 3, "padding": 2, "output_padding": 2}),
    "volume_with_gaps": ((1, 2, 2, 3, 2), (2, 1, 2, 1, 3), {"stride": [3, 2, 1]}),
}


def main():
    import numpy as np
    import torch

    torch.manual_seed(0)
    arrays = {}
    for case, (x_shape, w_shape, settings) in CASES.items():
        shapes = x_shape, w_shape, (w_shape[1] * settings.get("groups", 1),)
        x, w, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
        y = getattr(torch.nn.functional, f"conv_transpose{x.ndim - 2}d")(x, w, b, **settings)
        y.backward(dy := torch.randn(y.shape))
        tensors = {"x": x, "w": w, "b": b, "y": y, "dy": dy, "dx": x.grad, "dw": w.grad, "db": b.grad}
        arrays |= {f"{case}/{name}": array.detach().numpy() for name, array in tensors.items()}
    stem = Path(__file__).parent / "golden" / "torch_conv_transpose"
    np.savez_compressed(stem.with_suffix(".npz"), **arrays)
    cases = {case: settings for case, (_, _, settings) in CASES.items()}
    stem.with_suffix(".json").write_text(json.dumps(cases, indent=1) + "\n")


if __name__ == "__main__":
    main()
